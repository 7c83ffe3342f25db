//! A real `sectiond` on loopback, over the PostgreSQL and MinIO that `scripts/test` starts.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{World, eventually};

#[track_caller]
pub fn server_setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run the tests with scripts/test"))
}

/// A profile called `local` in `home/sources`, where the embedded authority would have it.
pub const DIRECTORY_PROFILE: &str = "provider = 'fs'\noptions = { root = 'home/sources' }\ncreators = ['*']";

pub fn bucket_profile(world: &World, endpoint: Option<&str>) -> String {
    let [default_endpoint, id, secret] = ["ENDPOINT", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"]
        .map(|name| server_setting(&format!("RCLONE_CONFIG_MINIO_{name}")));
    let (prefix, endpoint) = (world.name(), endpoint.unwrap_or(&default_endpoint));
    let options = format!(
        "bucket = 'section', prefix = '{prefix}', endpoint = '{endpoint}', access_key_id = '{id}', secret_access_key = '{secret}'"
    );
    format!("provider = 's3'\noptions = {{ {options} }}\ncreators = ['*']")
}

pub struct Service {
    child: Child,
    pub addr: String,
    pub log: PathBuf,
}

impl Service {
    /// Serves the world's `service.toml`. Port 0 takes any that is free.
    pub fn start(world: &World, addr: &str, options: &[&str]) -> Self {
        let log = world.path(&format!("service-{}.log", fastrand::u32(..)));
        let mut command = Command::new(env!("CARGO_BIN_EXE_sectiond"));
        command
            .args(["--config", "service.toml", "serve", "--addr", addr])
            .args(options)
            .stderr(File::create(&log).unwrap());
        command.env("SECTION_FAILPOINTS", world.path("failpoints"));
        let mut child = command.current_dir(world.path("")).env("SECTION_HOME", world.path("service")).spawn().unwrap();
        let mut addr = None;
        eventually("the service to listen", || {
            let said = fs::read_to_string(&log).unwrap();
            assert!(child.try_wait().unwrap().is_none(), "{said}");
            addr = said.lines().find_map(|line| {
                Some(serde_json::from_str::<serde_json::Value>(line).ok()?["addr"].as_str()?.to_owned())
            });
            addr.is_some()
        });
        Self { child, addr: addr.unwrap(), log }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.child.wait().unwrap()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl World {
    /// Writes `service.toml`, with a schema of this world's own.
    pub fn configure_service(&mut self, settings: &str, profile: &str) {
        let (server, schema) = (server_setting("SECTION_TEST_POSTGRES"), self.name());
        self.sh(&format!("psql -q '{server}' -c 'CREATE SCHEMA {schema}'"));
        let database = format!("{server}?options=-csearch_path%3D{schema}&application_name={schema}");
        let config = format!(
            "[control_service]\ndatabase = '{database}'\n{settings}\n[control_service.source_profiles.local]\n{profile}\n"
        );
        fs::write(self.path("service.toml"), config).unwrap();
        self.database = Some(database);
    }

    pub fn point_at(&self, home: &str, addr: &str) {
        fs::create_dir_all(self.path(home)).unwrap();
        self.sh(&format!("chmod 700 {home}"));
        fs::write(self.path(home).join("config.toml"), format!("[control_service]\nendpoint = 'http://{addr}'\n"))
            .unwrap();
    }

    /// A world whose `home` is a client of its own service.
    pub fn served(settings: &str, profile: impl FnOnce(&Self) -> String) -> Self {
        let mut world = Self::embedded();
        world.configure_service(settings, &profile(&world));
        let service = Service::start(&world, "127.0.0.1:0", &[]);
        world.point_at("home", &service.addr);
        world.service = Some(service);
        world
    }

    /// Starts the service again where it was, if there is one and it has died.
    pub fn revive_service(&mut self) {
        if let Some(dead) = self.service.take_if(|service| service.child.try_wait().unwrap().is_some()) {
            self.service = Some(Service::start(self, &dead.addr, &[]));
        }
    }

    pub fn service(&self) -> &Service {
        self.service.as_ref().unwrap()
    }
}
