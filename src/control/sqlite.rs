//! The embedded back end: one SQLite database in WAL mode, shared by many processes.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use notify::event::{AccessKind, AccessMode};
use notify::{EventKind, RecursiveMode, Watcher};
use parking_lot::Mutex;
use rusqlite::config::DbConfig;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, params_from_iter};

use super::audit::AuditEntry;
use super::sql::unavailable;
use super::{Backend, MIGRATIONS, Mode, Row, Sql, Tx, Value, Wakeups, pending_migrations};
use crate::Result;
use crate::base::disk;
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
use crate::base::ids::FsId;

const TIMEOUT: Duration = Duration::from_secs(30);
/// SQLite's own handler sleeps for up to 100 ms, far longer than a transaction here takes.
const BUSY_STEP: Duration = Duration::from_micros(250);

pub(super) struct Sqlite {
    dir: PathBuf,
    idle: Mutex<Vec<Connection>>,
    spool: Mutex<Option<File>>,
}

impl Sqlite {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let store = Self { dir: dir.to_owned(), idle: Mutex::default(), spool: Mutex::default() };
        let current = store.dir.join("control.db").exists() && store.with_connection(version)? == MIGRATIONS.len();
        if !current {
            store.migrate()?;
        }
        Ok(store)
    }

    fn migrate(&self) -> Result<()> {
        disk::create_durable_dir(&self.dir.join("wake"))?;
        // Changing the journal mode does not wait for a busy database, so first users take turns.
        let turn = disk::open_private(&self.dir.join("migrate.lock"))?;
        turn.lock().at(&self.dir)?;
        self.with_connection(|connection| {
            let steps = pending_migrations(version(connection)?)?;
            let script = format!("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {}", steps.concat());
            connection.execute_batch(&script).map_err(unavailable)?;
            failpoint("upgrade.schema_changed");
            connection
                .execute_batch(&format!("PRAGMA user_version = {}; COMMIT;", MIGRATIONS.len()))
                .map_err(unavailable)
        })?;
        disk::sync_path(&self.dir)
    }

    fn connect(&self) -> rusqlite::Result<Connection> {
        let mut connection = Connection::open(self.dir.join("control.db"))?;
        connection.busy_handler(Some(|tries: i32| {
            std::thread::sleep(BUSY_STEP);
            BUSY_STEP * tries.unsigned_abs() < TIMEOUT
        }))?;
        // Most users are short commands. A checkpoint at each exit would cost each of them two syncs.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 200")?;
        connection.set_prepared_statement_cache_capacity(64);
        Ok(connection)
    }

    /// A connection that failed is not used again.
    fn with_connection<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let idle = self.idle.lock().pop();
        let mut connection = idle.map_or_else(|| self.connect(), Ok).map_err(unavailable)?;
        let outcome = work(&mut connection);
        if connection.is_autocommit()
            && !outcome.as_ref().is_err_and(|error| error.code() == crate::Code::ServiceUnavailable)
        {
            self.idle.lock().push(connection);
        }
        outcome
    }

    fn wake_file(&self, fs: FsId) -> PathBuf {
        self.dir.join("wake").join(fs.to_string())
    }

    fn open_spool(&self) -> std::io::Result<File> {
        OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(self.dir.join("audit.spool"))
    }
}

fn version(connection: &mut Connection) -> Result<usize> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(unavailable)?;
    Ok(version as usize)
}

impl Backend for Sqlite {
    fn transact(&self, mode: Mode, work: &mut dyn FnMut(&dyn Sql) -> Result<()>) -> Result<()> {
        self.with_connection(|connection| {
            let begin = match mode {
                Mode::Read => "BEGIN",
                _ => {
                    let level = if matches!(mode, Mode::Hint) { "NORMAL" } else { "FULL" };
                    connection.pragma_update(None, "synchronous", level).map_err(unavailable)?;
                    "BEGIN IMMEDIATE"
                }
            };
            // These are cached statements, since a room asks for every read.
            Sql::execute(connection, begin, &[])?;
            // Watchers wake when this file closes, which the kernel does even for a writer killed just after its
            // commit.
            let wake_file = |()| match mode {
                Mode::Announce(fs) => disk::open_private(&self.wake_file(fs)).map(Some),
                _ => Ok(None),
            };
            let _wake_file =
                work(connection).and_then(wake_file).inspect_err(|_| _ = Sql::execute(connection, "ROLLBACK", &[]))?;
            Sql::execute(connection, "COMMIT", &[]).map(drop)
        })
    }

    fn subscribe(&self, fs: FsId) -> Result<Wakeups> {
        let path = self.wake_file(fs);
        disk::open_private(&path)?;
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            let closed = EventKind::Access(AccessKind::Close(AccessMode::Write));
            if event.map_or(true, |event| event.kind == closed || event.need_rescan()) {
                // A full channel already holds a wake-up.
                let _ = sender.try_send(());
            }
        })
        .map_err(unavailable)?;
        watcher.watch(&path, RecursiveMode::NonRecursive).map_err(unavailable)?;
        Ok(Wakeups::new(receiver, watcher))
    }

    fn spool(&self, entries: &[AuditEntry]) -> Result<()> {
        const DRAIN_AT: u64 = 32 << 20;
        let mut open = self.spool.lock();
        let file = match &mut *open {
            Some(file) => file,
            none => none.insert(self.open_spool().at(&self.dir)?),
        };
        // The newline comes first, so that a line cut short by a full disk cannot spoil the next.
        let mut lines = Vec::new();
        for entry in entries {
            lines.push(b'\n');
            serde_json::to_writer(&mut lines, entry).at(&self.dir)?;
        }
        file.lock_shared().at(&self.dir)?;
        let end = file.write_all(&lines).and_then(|()| std::io::Seek::stream_position(file));
        file.unlock().at(&self.dir)?;
        if end.at(&self.dir)? > DRAIN_AT { self.drain_spool() } else { Ok(()) }
    }

    fn forget(&self, fs: FsId) -> Result<()> {
        // Spooled entries would otherwise come into the table after its rows were deleted.
        self.drain_spool()?;
        disk::if_exists(std::fs::remove_file(self.wake_file(fs))).map(drop).at(&self.dir)
    }

    fn drain_spool(&self) -> Result<()> {
        let file = self.open_spool().at(&self.dir)?;
        file.lock().at(&self.dir)?;
        self.transact(Mode::Write, &mut |sql| {
            for line in BufReader::new(&file).split(b'\n') {
                // A line that was cut short belongs to a read that failed with it.
                if let Ok(entry) = serde_json::from_slice(&line.at(&self.dir)?) {
                    Tx(sql).append_audit(&entry)?;
                }
            }
            Ok(())
        })?;
        file.set_len(0).at(&self.dir)
    }
}

impl rusqlite::ToSql for Value {
    fn to_sql(&self, slot: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Null => slot.assign_null(),
            Self::Integer(number) => slot.assign_int(*number),
            Self::Text(text) => slot.assign_transient_text(text),
        }
    }
}

impl Sql for Connection {
    fn execute(&self, statement: &str, values: &[Value]) -> Result<usize> {
        self.prepare_cached(statement)
            .and_then(|mut prepared| prepared.execute(params_from_iter(values)))
            .map_err(unavailable)
    }

    fn query(&self, statement: &str, values: &[Value]) -> Result<Vec<Row>> {
        let mut prepared = self.prepare_cached(statement).map_err(unavailable)?;
        let columns = prepared.column_count();
        let rows = prepared.query_map(params_from_iter(values), |row| {
            let cells = (0..columns).map(|column| {
                Ok(match row.get_ref(column)? {
                    ValueRef::Integer(number) => Value::Integer(number),
                    ValueRef::Text(text) => Value::Text(String::from_utf8_lossy(text).into_owned()),
                    _ => Value::Null,
                })
            });
            cells.collect::<rusqlite::Result<_>>().map(Row)
        });
        rows.and_then(Iterator::collect).map_err(unavailable)
    }
}
