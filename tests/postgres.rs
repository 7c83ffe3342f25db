//! `database` against a PostgreSQL of the test's own. `psql` is the oracle for what a connection string means.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use self::Outcome::{Plain, Refused, Tls};
use crate::support::service::{DIRECTORY_PROFILE, Service};
use crate::support::*;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const SECTIOND: &str = "sectiond --config service.toml";
const ACCESS_RULES: &str = "local all section trust
host all section 127.0.0.1/32 trust
hostssl all tls_only 127.0.0.1/32 trust
hostnossl all plain_only 127.0.0.1/32 trust
hostssl all by_certificate 127.0.0.1/32 cert
host all by_password 127.0.0.1/32 scram-sha-256
";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Tls,
    Plain,
    Refused,
}

struct Server {
    w: World,
    port: String,
}

impl Server {
    /// It is not started yet.
    fn new() -> Self {
        let w = World::embedded();
        let port = w.sh(&format!(
            ". {CHECKOUT}/scripts/servers.sh; chmod 755 .; install -d -o postgres data
             postgres_tool initdb -D $PWD/data -U section -A trust --no-sync; free_port"
        ));
        fs::write(w.path("data/pg_hba.conf"), ACCESS_RULES).unwrap();
        Self { w, port }
    }

    /// It runs without TLS, and has the roles of `ACCESS_RULES`. The certificates lie in the world's directory.
    fn with_roles() -> Self {
        let server = Self::new();
        server.w.sh(&format!(". {CHECKOUT}/tests/support/certificates.sh"));
        server.restart("");
        server.sql(
            "CREATE USER tls_only SUPERUSER; CREATE USER plain_only SUPERUSER; CREATE USER by_certificate SUPERUSER;
             CREATE USER by_password SUPERUSER PASSWORD 'hunter2 :@/'",
        );
        server
    }

    fn pg_ctl(&self, arguments: &str) -> String {
        format!(". {CHECKOUT}/scripts/servers.sh; postgres_tool pg_ctl -D $PWD/data -l $PWD/data/log -w {arguments}")
    }

    fn restart(&self, settings: &str) {
        let options = format!("-h 127.0.0.1 -p {} -k $PWD/data -c fsync=off -c log_connections=on", self.port);
        self.w.sh(&self.pg_ctl(&format!("-o \"{options} {settings}\" restart")));
    }

    fn present(&self, certificate: &str) {
        self.w.sh(&format!(
            "for kind in crt key; do install -o postgres -m 600 {certificate}.$kind data/server.$kind; done; cp root.crt data"
        ));
        self.restart("-c ssl=on -c ssl_ca_file=root.crt");
    }

    fn url(&self) -> String {
        format!("postgres://section@127.0.0.1:{}/postgres", self.port)
    }

    fn sql(&self, statements: &str) {
        fs::write(self.w.path("script.sql"), statements).unwrap();
        self.w.sh(&format!("psql -X -v ON_ERROR_STOP=1 -f script.sql {}", self.url()));
    }

    /// Runs a client after the shell commands in `setup`. The `PG*` variables name this server, and the home is empty.
    fn outcome(&self, setup: &str, client: &str) -> (Outcome, String) {
        let output = self.w.run(&format!(
            "unset ${{!PG@}}; export HOME=$(mktemp -d -p $PWD) PGHOST=localhost PGPORT={} PGUSER=section PGDATABASE=postgres
             mkdir ~/.postgresql; : > data/log; {setup}
             {client}",
            self.port
        ));
        let (said, log) = (all_text(&output), self.w.read("data/log"));
        assert!(!said.contains("hunter2"), "{said}");
        if !output.status.success() {
            return (Refused, said);
        }
        let connection = log.lines().find(|line| line.contains("connection authorized")).unwrap();
        (if connection.contains("SSL enabled") { Tls } else { Plain }, said)
    }

    /// For where the `psql` at hand may be too old to ask, or where Section is stricter on purpose.
    #[track_caller]
    fn section_gives(&self, setup: &str, string: &str, expected: Outcome) -> String {
        let string = string.replace("PORT", &self.port).replace("SOCKETS", self.w.path("data").to_str().unwrap());
        configure(&self.w, &string);
        fs::write(self.w.path("string"), &string).unwrap();
        let (outcome, said) = self.outcome(setup, &format!("{SECTIOND} installations"));
        assert_eq!(outcome, expected, "Section, with `{string}` after `{setup}`: {said}");
        assert!(outcome != Refused || said.contains("error[invalid_config]"), "`{string}`: {said}");
        said
    }

    #[track_caller]
    fn both_give_after(&self, setup: &str, string: &str, expected: Outcome) {
        self.section_gives(setup, string, expected);
        let (outcome, said) = self.outcome(setup, "psql -X -w -d \"$(cat string)\" -c ''");
        assert_eq!(outcome, expected, "psql, with `{string}` after `{setup}`: {said}");
    }

    #[track_caller]
    fn both_give(&self, cases: &[(&str, Outcome)]) {
        for (string, expected) in cases {
            self.both_give_after("", string, *expected);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.w.run(&self.pg_ctl("-m immediate stop"));
    }
}

fn configure(w: &World, database: &str) {
    let database = serde_json::to_string(database).unwrap();
    let config = format!(
        "[control_service]\ndatabase = {database}\n[control_service.source_profiles.local]\n{DIRECTORY_PROFILE}"
    );
    fs::write(w.path("service.toml"), config).unwrap();
}

#[test]
fn each_sslmode_means_what_it_does_to_psql() {
    let server = Server::with_roles();
    server.both_give(&[("sslmode=prefer", Plain), ("sslmode=allow", Plain), ("sslmode=require", Refused)]);
    server.both_give_after("export PGREQUIRESSL=1", "", Refused);

    server.present("self_signed");
    server.both_give(&[
        ("", Tls),
        ("sslmode=disable", Plain),
        ("sslmode=disable user=tls_only", Refused),
        ("sslmode=allow", Plain),
        ("sslmode=allow user=tls_only", Tls),
        ("sslmode=prefer user=plain_only", Plain),
        ("sslmode=prefer sslrootcert=root.crt", Plain),
        ("sslmode=require", Tls),
        ("sslmode=require ssl_max_protocol_version=TLSv1.2", Tls),
        ("sslmode=require user=plain_only", Refused),
        ("sslmode=require sslrootcert=root.crt", Refused),
        ("sslmode=verify-ca", Refused),
        ("sslmode=verify-ca sslrootcert=self_signed.crt host=127.0.0.1", Tls),
        ("sslmode=verify-full sslrootcert=self_signed.crt host=127.0.0.1", Refused),
        ("sslmode=verify-full sslrootcert=self_signed.crt", Tls),
        ("sslmode=verify-full host=SOCKETS", Plain),
        ("sslmode=require host='' hostaddr=127.0.0.1", Tls),
    ]);

    server.present("signed");
    server.both_give(&[
        ("postgresql://section@localhost:PORT/postgres?sslmode=verify-full&sslrootcert=root.crt", Tls),
        ("postgres://127.0.0.1?sslmode=verify-full&sslrootcert=root.crt", Tls),
        ("postgres:///postgres?host=SOCKETS", Plain),
        ("sslmode=verify-full sslrootcert=root.crt host=db.invalid hostaddr=127.0.0.1", Refused),
        ("sslmode=verify-ca sslrootcert=root.crt host=db.invalid hostaddr=127.0.0.1", Tls),
        ("sslmode=verify-ca sslrootcert=impostor.crt", Refused),
        ("sslmode=verify-full sslrootcert=bundle.crt", Tls),
        ("host=SOCKETS/absent,localhost target_session_attrs=primary", Tls),
    ]);
    server.both_give_after("cp root.crt ~/.postgresql", "sslmode=verify-full", Tls);
    server.both_give_after("cp impostor.crt ~/.postgresql/root.crt", "sslmode=require", Refused);
    server.both_give_after("export PGSSLMODE=verify-full PGSSLROOTCERT=impostor.crt", "", Refused);
    server.both_give_after("export PGSSLMODE=verify-full PGSSLROOTCERT=impostor.crt", "sslrootcert=root.crt", Tls);

    // libpq has `system` from version 16.
    let trusted = "export SSL_CERT_FILE=root.crt";
    server.section_gives(trusted, "sslrootcert=system", Tls);
    server.section_gives(trusted, "sslrootcert=system host=db.invalid hostaddr=127.0.0.1", Refused);
    server.section_gives("export SSL_CERT_FILE=impostor.crt", "sslrootcert=system", Refused);
}

#[test]
fn certificates_are_judged_as_psql_judges_them() {
    let server = Server::with_roles();
    let cases: &[(&str, &[(&str, Outcome)])] = &[
        ("signed", &[("sslcrl=empty.crl", Tls), ("sslcrl=revoked.crl", Refused), ("sslcrldir=revoked", Refused)]),
        ("version_1", &[("", Tls), ("sslrootcert=impostor.crt", Refused), ("sslcrl=revoked.crl", Refused)]),
        ("other_name", &[("", Refused), ("host=DB.invalid hostaddr=127.0.0.1", Tls)]),
        ("chained", &[("", Tls), ("sslrootcert=intermediate.crt", Refused)]),
        ("no_authority", &[("sslrootcert=no_authority.crt", Tls)]),
        ("of_no_authority", &[("sslrootcert=no_authority.crt", Refused)]),
        ("of_a_server", &[("", Refused)]),
        ("address_as_name", &[("host=127.0.0.1", Tls), ("", Refused)]),
        ("expired", &[("", Refused)]),
        ("expired_version_1", &[("", Refused)]),
        ("of_expired_root", &[("sslrootcert=expired_root.crt", Refused)]),
        ("off_limits", &[("sslrootcert=limited.crt host=db.invalid hostaddr=127.0.0.1", Refused)]),
        ("off_limits", &[("sslrootcert=limited.crt sslmode=verify-ca", Refused)]),
        ("signed", &[("sslcrl=old_and_new.crl", Refused)]),
        ("of_unmarked", &[("sslrootcert=unmarked.crt", Refused)]),
        ("of_may_not_sign", &[("", Refused)]),
        ("of_too_far", &[("sslrootcert=short.crt", Refused)]),
        ("for_clients", &[("sslrootcert=for_clients.crt", Refused)]),
        ("of_for_clients", &[("sslrootcert=for_clients.crt", Refused)]),
    ];
    for (certificate, strings) in cases {
        println!("The server presents {certificate}.crt");
        server.present(certificate);
        for (string, expected) in *strings {
            server.both_give(&[(&format!("sslmode=verify-full sslrootcert=root.crt {string}"), *expected)]);
        }
    }
    server.present("signed");
    server.both_give_after(
        "cp root.crt ~/.postgresql; cp revoked.crl ~/.postgresql/root.crl",
        "sslmode=require",
        Refused,
    );
}

#[test]
fn passwords_and_client_certificates_are_found_where_psql_finds_them() {
    let server = Server::with_roles();
    server.present("signed");
    server.both_give(&[
        ("postgres://by_password:hunter2%20:%40%2F@localhost", Tls),
        ("user=by_password password='hunter2 :@/' channel_binding=require", Tls),
        ("user=by_password password='hunter2 :@/' channel_binding=require sslmode=disable", Refused),
        ("user=by_password password=hunter2", Refused),
        ("user=by_password", Refused),
        ("user=by_certificate sslcert=client.crt sslkey=client.key", Tls),
        ("user=by_certificate sslcert=client.crt sslkey=signed.key", Refused),
        ("user=by_certificate sslmode=require", Refused),
    ]);
    let lines = "# comment\nelsewhere:*:*:*:wrong\nlocalhost:*:postgres:by_password:hunter2 \\:@/\n*:*:*:*:wrong\n";
    fs::write(server.w.path("passwords"), lines).unwrap();
    let install_key = "cp client.crt ~/.postgresql/postgresql.crt; install client.key ~/.postgresql/postgresql.key";
    for (setup, string, expected) in [
        ("export PGPASSWORD='hunter2 :@/'", "user=by_password", Tls),
        ("install -m 600 passwords ~/.pgpass", "user=by_password", Tls),
        ("install -m 644 passwords ~/.pgpass", "user=by_password", Refused),
        ("chmod 600 passwords", "user=by_password passfile=passwords", Tls),
        ("export PGPASSFILE=passwords", "user=by_password host=127.0.0.1", Refused),
        (&format!("{install_key} -m 600"), "user=by_certificate", Tls),
        (&format!("{install_key} -m 644"), "user=by_certificate", Refused),
    ] {
        server.both_give_after(setup, string, expected);
    }
}

#[test]
fn a_string_that_cannot_be_honoured_is_refused_by_name_at_once_and_shows_no_password() {
    let w = World::embedded();
    // Nothing answers here, so a refusal cannot have come from a server.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let serve = format!("PGHOST=127.0.0.1 PGPORT={} timeout 20 {SECTIOND} serve", silent.local_addr().unwrap().port());
    for (string, named) in [
        ("password=hunter2 gssencmode=require", "`gssencmode`"),
        ("password=hunter2 require_auth=scram-sha-256", "`require_auth`"),
        ("requirepeer=postgres", "`requirepeer`"),
        ("service=main", "`service`"),
        ("sslpassword=hunter2", "`sslpassword`"),
        ("sslcertmode=require", "`sslcertmode`"),
        ("sslmode=verify_full", "`sslmode`"),
        ("sslmod=require", "`sslmod`"),
        ("sslmode=require sslrootcert=absent", "`sslrootcert`"),
        ("sslmode=require sslrootcert=system", "`sslrootcert=system`"),
        ("sslmode=require sslcrl=absent", "`sslcrl`"),
        ("sslcert=absent", "`sslcert`"),
        ("ssl_max_protocol_version=TLSv1.1", "`ssl_max_protocol_version`"),
        ("target_session_attrs=standby", "`target_session_attrs`"),
        ("password=a hunter2", "keyword=value"),
        ("password=a hunter2=b", "follows the password"),
        ("password='hunter2", "quote"),
        ("postgres://u:a@hunter2@localhost", "`@`"),
        ("postgres://u:hunter2/a@localhost", "`@`"),
        ("postgres://u:hunter2%@localhost", "`%`"),
        ("postgres://u:hunter2", "`port`"),
        ("postgres://?password=a&hunter2=b", "follows the password"),
    ] {
        configure(&w, string);
        let said = w.fails(&format!("HOME=$PWD {serve}"));
        assert!(said.contains("error[invalid_config]") && said.contains(named), "`{string}`: {said}");
        assert!(!said.contains("hunter2"), "`{string}`: {said}");
    }
    configure(&w, "");
    assert!(w.fails(&format!("PGREQUIREAUTH=none {serve}")).contains("`require_auth`"));
}

#[test]
fn the_servers_defaults_change_neither_isolation_nor_durability() {
    let mut server = Server::new();
    server.restart("-c default_transaction_isolation=serializable -c synchronous_commit=off");
    server.sql(
        "CREATE FUNCTION check_level() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
             ASSERT current_setting('transaction_isolation') = 'read committed', 'the level was not set'; END $$;
         CREATE FUNCTION on_migration() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM check_level(); END $$;
         CREATE FUNCTION on_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             PERFORM check_level();
             ASSERT TG_TABLE_NAME = 'audit' OR current_setting('synchronous_commit') = 'on', 'not durable';
             RETURN NULL; END $$;
         CREATE EVENT TRIGGER migrating ON ddl_command_start EXECUTE FUNCTION on_migration();",
    );
    configure(&server.w, &server.url());
    let service = Service::start(&server.w, "127.0.0.1:0", &[]);
    server.sql(
        "BEGIN ISOLATION LEVEL READ COMMITTED;
         SELECT format('CREATE TRIGGER writing BEFORE INSERT ON %I EXECUTE FUNCTION on_write()', name)
             FROM unnest(ARRAY['agents', 'commits', 'events', 'audit']) AS name \\gexec
         COMMIT;",
    );
    server.w.database = Some(server.url());
    server.w.point_at("home", &service.addr);
    server.w.sh("mkdir seed; echo 1 > seed/f; login alice; section fs create p --from seed; section fs attach p A");
    server.w.sh("echo 2 > A/f; section commit apply A -m second; section fs verify p");
    // Only a scoped agent's reads go to the audit log.
    server.w.sh("login bob; section --as alice fs grant p bob --role reader --scope f; section --as bob fs attach p B");
    assert!(server.w.sh("cat B/f; section --as alice fs audit p").contains("read"));
}

/// A `sectiond serve` that has said that it waits for its database.
struct Waiting(Child);

impl Waiting {
    fn start(w: &World) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sectiond"));
        command.args(["--config", "service.toml", "serve", "--addr", "127.0.0.1:0"]).current_dir(w.path(""));
        command.env("SECTION_HOME", w.path("service")).stderr(File::create(w.path("log")).unwrap());
        let mut waiting = Self(command.spawn().unwrap());
        waiting.until_it_says(w, "waiting for the database");
        waiting
    }

    fn until_it_says(&mut self, w: &World, words: &str) {
        eventually(words, || {
            assert!(self.0.try_wait().unwrap().is_none(), "{}", w.read("log"));
            w.read("log").contains(words)
        });
    }

    fn exit_code(&mut self) -> Option<i32> {
        eventually("the service to exit", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn the_service_comes_up_when_its_database_does_unless_it_is_refused() {
    let server = Server::new();
    let w = &server.w;
    configure(w, &format!("{}?password=hunter2", server.url()));
    let mut service = Waiting::start(w);
    assert!(w.fails(&format!("{SECTIOND} invite alice")).contains("error[service_unavailable]"));
    server.restart("");
    service.until_it_says(w, "listening");
    w.sh("curl -sf --noproxy '*' $(grep -o '\"addr\":\"[^\"]*' log | cut -d'\"' -f4)/healthz");
    assert!(!w.read("log").contains("hunter2"));
    drop(service);

    server.sql("INSERT INTO schema_versions VALUES (1000)");
    assert!(w.fails(&format!("timeout 20 {SECTIOND} serve")).contains("upgrade Section"));

    w.sh(&server.pg_ctl("stop"));
    configure(w, &format!("{}?dbname=absent", server.url()));
    let mut service = Waiting::start(w);
    server.restart("");
    assert_eq!(service.exit_code(), Some(2));
    assert!(w.read("log").contains("database \"absent\" does not exist"));
}

#[test]
fn a_service_that_waits_for_a_silent_database_stops_cleanly_on_sigterm() {
    let w = World::embedded();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    configure(&w, &format!("postgres://section@{}?connect_timeout=1", silent.local_addr().unwrap()));
    let mut service = Waiting::start(&w);
    assert!(w.read("log").contains("`connect_timeout`"));
    kill(Pid::from_raw(service.0.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(service.exit_code(), Some(0));
}
