//! A scratch directory with its own home, in which commands are typed as a user would type them.
//! With `SECTION_TEST_AUTHORITY=service` that home is the client of a `sectiond` on PostgreSQL.

pub mod model;
pub mod proxy;
pub mod s3_proxy;
pub mod service;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, umount2};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_section");
/// The backing directory of the FS that [`World::shared`] makes.
pub const SOURCE: &str = "home/sources/p";
pub const RECORDS: &str = "home/sources/p/.section/agentfs";

pub struct World {
    pub service: Option<service::Service>,
    pub database: Option<String>,
    dir: tempfile::TempDir,
    _watchdog: mpsc::Sender<()>,
}

impl World {
    pub fn new() -> Self {
        match std::env::var("SECTION_TEST_AUTHORITY").as_deref() {
            Ok("service") => Self::served("", |_| service::DIRECTORY_PROFILE.to_owned()),
            _ => Self::embedded(),
        }
    }

    /// For what only the embedded authority does, or does in a process that the test kills.
    pub fn embedded() -> Self {
        Self::embedded_in(std::env::temp_dir())
    }

    pub fn embedded_in(parent: impl AsRef<Path>) -> Self {
        let dir = tempfile::Builder::new().prefix("section-test-").tempdir_in(parent).unwrap();
        let (alive, watch) = mpsc::channel();
        let root = dir.path().to_owned();
        // A call that hangs on a mount fails once its daemon is gone.
        std::thread::spawn(move || {
            if watch.recv_timeout(Duration::from_secs(amount("SECTION_TEST_SECONDS", 600)))
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                tear_down(&root);
            }
        });
        fs::DirBuilder::new().mode(0o700).create(dir.path().join("home")).unwrap();
        Self { service: None, database: None, dir, _watchdog: alive }
    }

    /// Unique, and fit for a schema or a prefix.
    pub fn name(&self) -> String {
        self.dir.path().file_name().unwrap().to_str().unwrap().replace('-', "_").to_lowercase()
    }

    /// Alice owns `p`, which starts as `seed` left its directory. Nothing is attached.
    pub fn seeded(self, seed: &str) -> Self {
        self.sh(&format!("mkdir seed; (cd seed; {seed}); for name in alice bob carol dave; do login $name; done"));
        self.sh("section fs create p --from seed");
        self
    }

    /// Attaches alice at `A`, and bob, a writer, at `B`.
    pub fn attached(self) -> Self {
        self.sh("section fs grant p bob --role writer; section fs attach p A; section --as bob fs attach p B");
        self
    }

    pub fn with_fs(seed: &str) -> Self {
        Self::new().seeded(seed)
    }

    pub fn shared(seed: &str) -> Self {
        Self::with_fs(seed).attached()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    pub fn command(&self, script: &str) -> Command {
        let inviter = format!("sectiond --config {}", self.path("service.toml").display());
        let invite = self.database.as_ref().map(|_| format!("--invite $({inviter} invite $1)")).unwrap_or_default();
        let mut command = Command::new("timeout");
        let path = format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
        command.args([
            "-k",
            "5",
            "180",
            "bash",
            "-euo",
            "pipefail",
            "-c",
            &format!("umask 022; login() {{ section agent login $1 {invite}; }}; {script}"),
        ]);
        command
            .current_dir(self.dir.path())
            .env("SECTION_HOME", self.path("home"))
            .env("SECTION_FAILPOINTS", self.path("failpoints"))
            .env("PATH", path)
            .stdin(Stdio::null());
        command.env_remove("SECTION_AGENT").env_remove("SECTION_CONFIG").env_remove("SECTION_ACT_AS");
        command.envs(
            ["AUTHOR", "COMMITTER"]
                .iter()
                .flat_map(|who| [(format!("GIT_{who}_NAME"), "test"), (format!("GIT_{who}_EMAIL"), "test@localhost")]),
        );
        command
    }

    /// Whatever the script leaves running in the background ends with it.
    pub fn run(&self, script: &str) -> Output {
        let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let [out, err] = files.each_ref().map(|file| fs::File::options().append(true).open(file).unwrap());
        let mut child = self.command(script).stdout(out).stderr(err).process_group(0).spawn().unwrap();
        let status = child.wait().unwrap();
        let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
        let [stdout, stderr] = files.map(|file| fs::read(file).unwrap());
        Output { status, stdout, stderr }
    }

    /// Like `run`, and it also says which commands failed, and on which lines of the script. The trap writes to a file of
    /// its own. It also keeps bash from replacing itself with the last command, after which bash would report a killed
    /// one on stderr, so tests that look at stderr use `run`.
    fn run_traced(&self, script: &str) -> (Output, String) {
        let log = tempfile::NamedTempFile::new().unwrap();
        let note = r#"printf "line %s: status %s from: %s\n" "$LINENO" "$?" "$BASH_COMMAND""#;
        // The trap shares the script's first line, so the lines keep their numbers.
        let trap = format!(r#"set -E; trap '{note} 2> /dev/null >> "{}" || true' ERR"#, log.path().display());
        let output = self.run(&format!("{trap}; {script}"));
        (output, String::from_utf8_lossy(&fs::read(log).unwrap()).into_owned())
    }

    /// Gives the standard output of a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let (output, failed) = self.run_traced(script);
        assert!(output.status.success(), "`{script}` failed: {}\n{failed}{}", output.status, all_text(&output));
        String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
    }

    /// All that a script which must fail has to say.
    #[track_caller]
    pub fn fails(&self, script: &str) -> String {
        let output = self.run(script);
        assert!(!output.status.success(), "`{script}` succeeded:\n{}", all_text(&output));
        all_text(&output)
    }

    /// Appends `--json` to the script's last command.
    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        self.lines(script).pop().unwrap()
    }

    #[track_caller]
    pub fn lines(&self, script: &str) -> Vec<Value> {
        self.sh(&format!("{script} --json"))
            .lines()
            .filter(|line| line.starts_with('{'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Checks the exit status, the code and the error's shape, and gives the error.
    #[track_caller]
    pub fn error(&self, script: &str, exit: i32, code: &str) -> Value {
        let (output, failed) = self.run_traced(&format!("{script} --json"));
        assert_eq!(output.status.code(), Some(exit), "`{script}`:\n{failed}{}", all_text(&output));
        let error = match serde_json::from_slice::<Value>(&output.stdout) {
            Ok(mut answer) => answer["error"].take(),
            Err(_) => panic!("`{script}` printed no error in JSON:\n{failed}{}", all_text(&output)),
        };
        assert_eq!(error["code"], code, "`{script}`: {error}");
        assert_eq!(keys(&error), ["code", "message", "retryable", "details"]);
        assert!(error["details"]["next_step"].as_str().is_some_and(|step| !step.is_empty()));
        error
    }

    #[track_caller]
    pub fn denied(&self, script: &str, rule: &str) {
        assert_eq!(self.error(script, 1, "grant_denied")["details"]["rule"], rule, "`{script}`");
    }

    /// The uncommitted paths, each as "op path".
    #[track_caller]
    pub fn dirty(&self, dir: &str) -> Vec<String> {
        op_paths(&self.json(&format!("section commit status {dir}"))["paths"])
    }

    #[track_caller]
    pub fn assert_clean(&self, dir: &str) {
        assert_eq!(self.dirty(dir), [""; 0]);
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    /// Every path beneath a directory, sorted and on one line.
    #[track_caller]
    pub fn listing(&self, dir: &str) -> String {
        snapshot(&self.path(dir)).into_keys().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn assert_same(&self, a: &str, b: &str) {
        assert_eq!(snapshot(&self.path(a)), snapshot(&self.path(b)), "{a} against {b}");
    }

    /// Bob is a contributor at `B`, carol a reviewer, and dave a gate. Alice is at `A`.
    pub fn reviewed(seed: &str) -> Self {
        let w = Self::with_fs(seed);
        w.sh("section fs grant p bob --role contributor; section fs grant p carol --role reviewer
              section fs grant p dave --capabilities read,gate; section fs attach p A; section --as bob fs attach p B");
        w
    }

    /// Runs `edits` in a working copy, and gives the id of the proposal that is made of them.
    #[track_caller]
    pub fn propose(&self, dir: &str, edits: &str) -> String {
        let proposed = self.json(&format!("cd {dir}; {edits}; section commit propose -m proposed"));
        proposed["proposal"]["proposal_id"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn approve_and_merge(&self, id: &str) -> Value {
        self.json(&format!("section --as carol proposal approve p {id}; section --as carol proposal merge p {id}"))["commit"].take()
    }

    pub fn kinds(&self) -> Vec<String> {
        field(&Value::Array(self.lines("section fs events p")), "kind")
    }

    /// The directory in the home that holds the state of the working copy at `dir`.
    pub fn state_dir(&self, dir: &str) -> PathBuf {
        let is_it = |state: &PathBuf| {
            fs::read_to_string(state.join("mount.json")).unwrap().contains(&format!("\"{}\"", self.path(dir).display()))
        };
        fs::read_dir(self.path("home/agentfs/copies")).unwrap().map(|entry| entry.unwrap().path()).find(is_it).unwrap()
    }

    pub fn daemon(&self, dir: &str) -> Pid {
        Pid::from_raw(fs::read_to_string(self.state_dir(dir).join("daemon.pid")).unwrap().parse().unwrap())
    }

    pub fn kill_daemon(&self, dir: &str) {
        kill(self.daemon(dir), Signal::SIGKILL).unwrap();
    }

    /// The next process to come to that failpoint dies there, or with `pause` stops.
    pub fn arm(&self, point: &str, order: &str) {
        self.sh(&format!("rm -rf failpoints; mkdir failpoints; echo {order} > failpoints/{point}"));
    }

    /// Waits for the process that came to the failpoint, until it is dead or stopped.
    #[track_caller]
    pub fn fired(&self, point: &str) -> Pid {
        let pid = || fs::read_to_string(self.path("failpoints/fired")).ok()?.parse().ok();
        let is_still = |pid: i32| {
            fs::read_to_string(format!("/proc/{pid}/status"))
                .map_or(true, |it| it.contains("State:\tT") || it.contains("State:\tZ"))
        };
        eventually(point, || pid().is_some_and(is_still));
        Pid::from_raw(pid().unwrap())
    }

    /// For tests that damage the control store, or put it in a state that only a crash would.
    pub fn sql(&self, statements: &str) {
        if let Some(database) = &self.database {
            let output =
                Command::new("psql").args([database, "-v", "ON_ERROR_STOP=1", "-c", statements]).output().unwrap();
            return assert!(output.status.success() && !all_text(&output).contains(" 0\n"), "{}", all_text(&output));
        }
        let store = rusqlite::Connection::open(self.path("home/control/control.db")).unwrap();
        store.execute_batch(statements).unwrap();
        assert!(store.total_changes() > 0 || statements.starts_with("ALTER"), "`{statements}` changed nothing");
    }
}

impl Drop for World {
    fn drop(&mut self) {
        tear_down(self.dir.path());
    }
}

/// Ends the daemons that this world started, and takes down its mounts.
fn tear_down(root: &Path) {
    let state = format!("{}/", root.display());
    for process in fs::read_dir("/proc").unwrap().flatten() {
        let line = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
        if line.contains("\0mount-daemon\0") && line.contains(&state) {
            let _ = kill(Pid::from_raw(process.file_name().to_str().unwrap().parse().unwrap()), Signal::SIGKILL);
        }
    }
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    // A run's mount lies elsewhere.
    let copies = fs::read_dir(root.join("home/agentfs/copies")).into_iter().flatten().flatten();
    let records: String = copies.filter_map(|copy| fs::read_to_string(copy.path().join("mount.json")).ok()).collect();
    for mount in mounts.lines().rev().filter_map(|line| line.split(' ').nth(1)).filter(|mount| {
        mount.starts_with(&state) || (mount.starts_with("/tmp/section-run-") && records.contains(mount))
    }) {
        let _ = umount2(mount.replace("\\040", " ").as_str(), MntFlags::MNT_DETACH);
    }
}

/// How much of something a test does: a little, unless `scripts/soak` sets the variable.
pub fn amount(variable: &str, quick: u64) -> u64 {
    std::env::var(variable).map_or(quick, |value| value.parse().unwrap())
}

pub fn all_text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr[..]].concat()).into_owned()
}

pub fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

pub fn field(items: &Value, name: &str) -> Vec<String> {
    items.as_array().unwrap().iter().map(|item| item[name].as_str().unwrap_or("-").to_owned()).collect()
}

pub fn op_paths(items: &Value) -> Vec<String> {
    field(items, "op").into_iter().zip(field(items, "path")).map(|(op, path)| format!("{op} {path}")).collect()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(30), "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Dir,
    File { text: String, executable: bool },
    Link(String),
}

/// All that a commit records of a directory.
pub fn snapshot(root: &Path) -> BTreeMap<String, Item> {
    let (mut items, mut dirs) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(&dir)
            .unwrap()
            .map(Result::unwrap)
            .filter(|entry| ![".section", ".git"].contains(&&*entry.file_name().to_string_lossy()))
        {
            let (path, found) = (entry.path(), entry.metadata().unwrap());
            let item = if found.is_dir() {
                dirs.push(path.clone());
                Item::Dir
            } else if found.is_symlink() {
                Item::Link(fs::read_link(&path).unwrap().display().to_string())
            } else {
                let bytes = fs::read(&path).unwrap();
                assert_eq!(bytes.len() as u64, found.len(), "the size of {}", path.display());
                Item::File {
                    text: bytes.into_iter().map(char::from).collect(),
                    executable: found.permissions().mode() & 0o100 != 0,
                }
            };
            items.insert(path.strip_prefix(root).unwrap().display().to_string(), item);
        }
    }
    items
}

/// The outside edits to `p`, each as "op path".
#[track_caller]
pub fn drift(w: &World) -> Vec<String> {
    op_paths(&w.json("section fs drift p")["paths"])
}

#[test]
fn a_failing_script_names_its_line_and_command_but_not_on_stderr() {
    let script = "echo one >&2\nif false; then :; fi\n(true; test 1 = 2)\necho never";
    let (output, failed) = World::embedded().run_traced(script);
    assert_eq!(failed.lines().next(), Some("line 3: status 1 from: test 1 = 2"), "{failed}");
    assert_eq!((output.status.code(), all_text(&output).as_str()), (Some(1), "one\n"));
}
