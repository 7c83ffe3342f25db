//! The back end for several services at once.
//!
//! Writers take an advisory lock first, one for each FS, so they are serialized as on SQLite and never deadlock.

mod certificate;
mod connect;
mod connection_string;
mod password_file;
mod tls;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Once};
use std::time::Duration;

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use postgres::fallible_iterator::FallibleIterator;
use postgres::types::{IsNull, ToSql, Type, to_sql_checked};
use postgres::{Client, IsolationLevel, Statement};

use self::connect::{Connector, start_up_failure};
use super::audit::AuditEntry;
use super::sql::unavailable;
use super::{Backend, Mode, Row, Sql, Tx, Value, Wakeups, pending_migrations};
use crate::base::failpoint::failpoint;
use crate::base::ids::FsId;
use crate::base::net;
use crate::config::Secret;
use crate::{Error, Result};

/// This is more than one account can use at once.
const CONNECTIONS: u32 = 32;
const TIMEOUT: Duration = Duration::from_secs(5);
const CHANNEL: &str = "section_events";
/// A writer must see what was committed while it waited for its lock. At a stricter level, which a server or a role may
/// have as its default, it would read from a snapshot taken before the wait.
///
/// A writer that is paused in a transaction is cut off, so that it holds up the others for no longer than this.
const BEGIN_WRITE: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL idle_in_transaction_session_timeout = '8s'; SET LOCAL lock_timeout = '30s';";
/// Every setting but `off` flushes a commit to disk, so the others are left as the operator chose them.
const BE_DURABLE: &str =
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';";

type Subscribers = Mutex<HashMap<FsId, Vec<Sender<()>>>>;

pub(super) struct Postgres {
    server: Server,
    pool: r2d2::Pool<Server>,
    subscribers: Arc<Subscribers>,
    listening: Once,
}

#[derive(Clone)]
struct Server(Arc<Connector>);

struct Connection {
    client: Client,
    prepared: HashMap<String, Statement>,
}

impl r2d2::ManageConnection for Server {
    type Connection = Connection;
    type Error = Error;

    fn connect(&self) -> Result<Connection> {
        Ok(Connection { client: self.0.connect()?, prepared: HashMap::new() })
    }

    fn is_valid(&self, connection: &mut Connection) -> Result<()> {
        connection.client.is_valid(TIMEOUT).map_err(failure)
    }

    fn has_broken(&self, connection: &mut Connection) -> bool {
        connection.client.is_closed()
    }
}

fn failure(error: postgres::Error) -> Error {
    match error.as_db_error() {
        // Class 22 is a value that the database cannot hold, such as a NUL in a name.
        Some(cause) if cause.code().code().starts_with("22") => Error::invalid(cause.message()),
        Some(cause) => unavailable(cause.message()),
        None => unavailable(net::with_causes(&error)),
    }
}

impl Postgres {
    pub(super) fn open(connection_string: &Secret) -> Result<Self> {
        let server = Server(Arc::new(Connector::new(&connection_string.0)?));
        migrate(&mut server.0.connect()?)?;
        let pool = r2d2::Pool::builder().max_size(CONNECTIONS).min_idle(Some(1)).connection_timeout(TIMEOUT);
        let pool = pool.test_on_check_out(false).build_unchecked(server.clone());
        Ok(Self { server, pool, subscribers: Arc::default(), listening: Once::new() })
    }

    /// After a restart of the server every idle connection is dead, which shows only when it is used.
    fn begin(&self, statement: &str) -> Result<r2d2::PooledConnection<Server>> {
        let mut dead = 0;
        loop {
            let mut connection = self.pool.get().map_err(unavailable)?;
            match connection.client.batch_execute(statement) {
                Ok(()) => return Ok(connection),
                Err(error) if connection.client.batch_execute("ROLLBACK").is_ok() || dead == CONNECTIONS => {
                    return Err(failure(error));
                }
                Err(_) => dead += 1,
            }
        }
    }
}

fn migrate(client: &mut Client) -> Result<()> {
    // The level matters for the same reason as in `BEGIN_WRITE`.
    let mut transaction =
        client.build_transaction().isolation_level(IsolationLevel::ReadCommitted).start().map_err(start_up_failure)?;
    let prepare =
        "SELECT pg_advisory_xact_lock(0); CREATE TABLE IF NOT EXISTS schema_versions (version BIGINT PRIMARY KEY)";
    transaction.batch_execute(prepare).map_err(start_up_failure)?;
    let found: i64 = transaction
        .query_one("SELECT count(*) FROM schema_versions", &[])
        .and_then(|row| row.try_get(0))
        .map_err(start_up_failure)?;
    for (step, version) in pending_migrations(found as usize)?.iter().zip(found + 1..) {
        // Ids are compared and ordered by their bytes, as SQLite does, whatever the database's locale.
        let step = step.replace(" TEXT", " TEXT COLLATE \"C\"");
        transaction
            .batch_execute(&format!("{step} INSERT INTO schema_versions VALUES ({version})"))
            .map_err(start_up_failure)?;
        failpoint("upgrade.schema_changed");
    }
    transaction.commit().map_err(start_up_failure)
}

impl Backend for Postgres {
    fn transact(&self, mode: Mode, work: &mut dyn FnMut(&dyn Sql) -> Result<()>) -> Result<()> {
        let begin = match mode {
            Mode::Read => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY".to_owned(),
            Mode::Write => format!("{BEGIN_WRITE} {BE_DURABLE} SELECT pg_advisory_xact_lock(0)"),
            Mode::Announce(fs) => format!(
                "{BEGIN_WRITE} {BE_DURABLE} SELECT pg_advisory_xact_lock_shared(0), pg_advisory_xact_lock(hashtextextended('{fs}', 0)); NOTIFY {CHANNEL}, '{fs}'"
            ),
            Mode::Hint => format!("{BEGIN_WRITE} SET LOCAL synchronous_commit = off"),
        };
        let mut connection = self.begin(&begin)?;
        let outcome = work(&Session(RefCell::new(&mut connection)));
        let ended = connection.client.batch_execute(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" });
        outcome.and(ended.map_err(failure))
    }

    fn subscribe(&self, fs: FsId) -> Result<Wakeups> {
        self.listening.call_once(|| {
            let (server, subscribers) = (self.server.clone(), self.subscribers.clone());
            std::thread::spawn(move || {
                loop {
                    if let Err(error) = listen(&server, &subscribers) {
                        tracing::warn!("not hearing of events: {error}");
                    }
                    std::thread::sleep(Duration::from_millis(500));
                }
            });
        });
        let (sender, receiver) = crossbeam_channel::bounded(1);
        self.subscribers.lock().entry(fs).or_default().push(sender);
        Ok(Wakeups::new(receiver, ()))
    }

    fn spool(&self, entries: &[AuditEntry]) -> Result<()> {
        self.transact(Mode::Hint, &mut |sql| entries.iter().try_for_each(|entry| Tx(sql).append_audit(entry)))
    }
}

fn listen(server: &Server, subscribers: &Subscribers) -> Result<()> {
    let wake_all = |senders: &mut Vec<Sender<()>>| {
        senders.retain(|sender| !sender.try_send(()).is_err_and(|cause| cause.is_disconnected()))
    };
    let mut client = server.0.connect()?;
    client.batch_execute(&format!("LISTEN {CHANNEL}")).map_err(failure)?;
    // Whatever was announced before now went unheard.
    subscribers.lock().values_mut().for_each(wake_all);
    let mut notifications = client.notifications();
    let mut heard = notifications.blocking_iter();
    while let Some(notification) = heard.next().map_err(failure)? {
        if let Ok(fs) = notification.payload().parse()
            && let Some(senders) = subscribers.lock().get_mut(&fs)
        {
            wake_all(senders);
        }
    }
    Ok(())
}

struct Session<'a>(RefCell<&'a mut Connection>);

impl Session<'_> {
    fn with<T>(
        &self,
        text: &str,
        values: &[Value],
        run: impl FnOnce(&mut Client, &Statement, &[&(dyn ToSql + Sync)]) -> Result<T, postgres::Error>,
    ) -> Result<T> {
        let Connection { client, prepared } = &mut **self.0.borrow_mut();
        if !prepared.contains_key(text) {
            prepared.insert(text.to_owned(), client.prepare(&text.replace('?', "$")).map_err(failure)?);
        }
        run(client, &prepared[text], &values.iter().map(|value| value as _).collect::<Vec<_>>()).map_err(failure)
    }
}

impl Sql for Session<'_> {
    fn execute(&self, statement: &str, values: &[Value]) -> Result<usize> {
        self.with(statement, values, |client, statement, values| Ok(client.execute(statement, values)? as usize))
    }

    fn query(&self, statement: &str, values: &[Value]) -> Result<Vec<Row>> {
        let read = |row: &postgres::Row| {
            let cell = |(index, column): (usize, &postgres::Column)| match *column.type_() {
                Type::INT8 => row.try_get::<_, Option<i64>>(index).map(Value::from),
                _ => row.try_get::<_, Option<String>>(index).map(Value::from),
            };
            row.columns().iter().enumerate().map(cell).collect::<Result<_, _>>().map(Row)
        };
        self.with(statement, values, |client, statement, values| {
            client.query(statement, values)?.iter().map(read).collect()
        })
    }
}

impl ToSql for Value {
    fn to_sql(
        &self,
        kind: &Type,
        out: &mut bytes::BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) => number.to_sql_checked(kind, out),
            Self::Text(text) => text.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
