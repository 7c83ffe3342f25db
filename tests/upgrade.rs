//! What a release stored opens, whole, in this one. `scripts/fixture` made each archive, and none ever changes.

use std::fs;

use crate::support::service::{Service, bucket_profile, server_setting};
use crate::support::*;

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests");
/// These are the steps of a conversion, in order. The first writer takes them.
const CONVERSION: [&str; 6] =
    ["upgrade.file_packed", "upgrade.packed", "index.written", "upgrade.saved", "upgrade.indexed", "upgrade.finished"];
const COLLECTION: [&str; 3] = ["gc.repacked", "gc.retired", "gc.converted_file_removed"];
const COMMIT: &str = "section commit apply work -m later";
const GC: &str = "section fs gc p";

#[test]
fn a_home_in_version_1_of_every_format_opens() {
    let (w, archive) = (World::embedded(), concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/home-1.tar.gz"));
    // A home knows its own place, so it is put where it was made.
    let script = "mount --bind . /mnt; cd /mnt; export SECTION_HOME=/mnt/home; trap 'section fs detach work > log' EXIT
        section fs verify p > log; section fs verify --source home/sources/p > log; section --as helper fs attach p work > log
        cat work/docs/draft; wc -c < work/docs/large-draft; ls work; section log | cut -d' ' -f6-
        open=$(section proposal list p | grep -o 'prp_[0-9a-f]*'); section proposal merge p $open > log
        section fs sync work > log; section commit apply work -m later > log; section fs verify p > log
        section fs attach p old --at v1 > log; wc -c < old/large; readlink old/link; section fs detach old > log; ls home/sources/p/docs";
    std::fs::write(w.path("script"), script).unwrap();
    let expected = "unsaved\n300000\ndocs\nhelper  Merged\nowner  [v1] Import seed\n5000000\ndocs\ndraft\nlarge-draft\nmerged\nproposed\nreadme";
    assert_eq!(w.sh(&format!("tar xf {archive}; unshare -m bash -euo pipefail script")), expected);
}

/// An archive of version 1, unpacked where no process has opened it yet. `ids/NAME` names each commit and proposal of
/// its FS `p`, and `expected/NAME` holds the files that it must have.
struct Fixture {
    w: World,
    /// This is where the records of `p` lie, as rclone spells it.
    records: String,
}

impl Fixture {
    fn unpack(kind: &str) -> World {
        let w = World::embedded();
        w.sh(&format!(
            "tar xf {TESTS}/fixtures/{kind}-1.tar.gz; . {TESTS}/support/history.sh
             sed -i \"s|/mnt/|$PWD/|; s|section-run-[^\\\"]*|section-run-{}|\" home/agentfs/copies/*/mount.json
             mkdir -p expected/first; cd expected; edit first first
             for step in first:second second:third third:merged merged:rejected merged:open merged:unsaved; do
                 cp -a ${{step%:*}} ${{step#*:}}; edit ${{step#*:}} ${{step#*:}}
             done
             cp -a merged head",
            w.name()
        ));
        w
    }

    /// SQLite, and a project that `init` governs. The run `kept` has the unsaved work.
    fn project() -> Self {
        let w = Self::unpack("project");
        // No signature covers the place of a source.
        w.sql(&format!("UPDATE filesystems SET body = replace(body, '/mnt/', '{}')", w.path("").display()));
        Self { records: w.sh("echo $PWD/home/agentfs/records/*"), w }
    }

    /// PostgreSQL and a bucket, with no service yet. The helper's working copy has the unsaved work.
    fn unserved_bucket() -> Self {
        let mut w = Self::unpack("service");
        w.configure_service("", &bucket_profile(&w, None));
        let (server, place) = (server_setting("SECTION_TEST_POSTGRES"), w.name());
        w.sh(&format!(
            r#"sed '/^CREATE SCHEMA/d; s/fixture_place/{place}/g' control.sql | psql -q -1 -v ON_ERROR_STOP=1 '{server}' -f -
               rclone -q copy --transfers 16 --no-check-dest --exclude '/p/{{link,tool}}' bucket minio:section/{place}
               while IFS=';' read -r name labels; do
                   options=$(grep -o '"section-[^,}}]*' <<< "$labels" | sed 's/":"/=/; s/"//g; s/^/--metadata-set /')
                   rclone -q copyto -M $options bucket/p/$name minio:section/{place}/p/$name
               done < labels"#
        ));
        Self { records: format!("minio:section/{place}/p/.section/agentfs"), w }
    }

    /// Starts the service, and has the home look for it at its new address.
    fn served(mut self) -> Self {
        let service = Service::start(&self.w, "127.0.0.1:0", &[]);
        let files = "home/config.toml home/installations/*.json home/agentfs/copies/*/mount.json";
        self.w.sh(&format!("sed -i 's/127.0.0.1:[0-9]*/{}/' {files}", service.addr));
        self.w.service = Some(service);
        self
    }

    fn bucket() -> Self {
        Self::unserved_bucket().served()
    }

    fn is_project(&self) -> bool {
        self.w.database.is_none()
    }

    /// Lists the files of the store, of either version.
    fn store_files(&self) -> Vec<String> {
        let listing =
            format!("rclone lsf -R --files-only --include '/{{packs,objects,store,index}}/**' {} | sort", self.records);
        self.w.sh(&listing).lines().map(str::to_owned).collect()
    }

    fn old_files(&self) -> Vec<String> {
        let is_old = |file: &String| file.starts_with("packs/") || file.starts_with("objects/");
        self.store_files().into_iter().filter(is_old).collect()
    }

    /// Copies the records to where an auditor would find them, beside the files that the head must have.
    fn copy_out(&self) {
        self.w.sh(&format!(
            "rm -rf copy; cp -a expected/head copy; rclone -q copy {} copy/.section/agentfs",
            self.records
        ));
    }

    /// Gives the summaries of the commits that changed `path`, but for the first commit's, which `init` words.
    #[track_caller]
    fn log(&self, path: &str) -> String {
        let commits = self.w.json(&format!("section log --fs p {path}"))["commits"].take();
        let first = self.w.read("ids/first");
        let names = field(&commits, "commit_id").into_iter().zip(field(&commits, "summary"));
        Vec::from_iter(names.map(|(id, summary)| if id == first.trim() { "first".to_owned() } else { summary }))
            .join(" ")
    }

    #[track_caller]
    fn assert_holds(&self, names: &str) {
        self.w.sh(&format!(
            "for name in {names}; do
                 section fs attach p view --at $(cat ids/$name); diff -r --no-dereference view expected/$name
                 test -x view/tool; section fs detach view
             done"
        ));
    }

    /// `verify` reads every object of every commit, so a few files of one view stand for the rest here.
    #[track_caller]
    fn assert_sound(&self) {
        self.copy_out();
        self.w.sh("section fs verify p; SECTION_HOME=$PWD/auditor section fs verify --source copy");
        self.w.sh("section fs attach p view --at $(cat ids/second)
                   for file in large leaked docs/gone many/250; do cmp view/$file expected/second/$file; done
                   section fs detach view");
        assert_eq!([self.log("docs/gone"), self.log("many/250")], ["third first", "second first"]);
        assert!(self.w.sh("section proposal show p $(cat ids/open)").ends_with("-300\n+proposed"));
    }

    #[track_caller]
    fn assert_whole(&self) {
        let w = &self.w;
        self.assert_sound();
        self.assert_holds("first second third merged open");
        assert_eq!(
            w.sh("section fs attach p view --at v1 >&2; cat view/docs/gone; section fs detach view >&2"),
            "soon gone"
        );
        let logs = ["large", "leaked", "many/399", "docs", "tool"].map(|path| self.log(path));
        assert_eq!(logs, ["third first", "third second", "third first", "merged third second first", "first"]);
        let proposals = w.json("section proposal list p --all")["proposals"].take();
        assert_eq!(field(&proposals, "summary"), ["open", "rejected", "freed", "merged"]);
        assert_eq!(field(&proposals, "state"), ["open", "rejected", "rejected", "merged"]);
        assert_eq!(w.json("section proposal show p $(cat ids/freed)")["proposal"]["freed"], true);
        assert_eq!(drift(w), [""; 0]);
        self.assert_unsaved_work_is_kept();
    }

    #[track_caller]
    fn assert_unsaved_work_is_kept(&self) {
        let w = &self.w;
        if self.is_project() {
            let diff = w.sh("section runs diff kept");
            assert!(diff.contains(" hello\n+more\n") && diff.contains("patch\n"), "{diff}");
            // A run that is resumed takes in the head, which may have `later`.
            w.sh("section run --name kept --expose $PWD/expected -- diff -r --no-dereference -x later . $PWD/expected/unsaved");
        } else {
            w.sh("section --as helper fs attach p drafts; diff -r --no-dereference drafts expected/unsaved; section fs detach drafts");
        }
    }

    /// Leaves a change for `COMMIT` in the owner's working copy.
    fn prepare_commit(&self) {
        self.w.sh("section fs attach p work; echo later > work/later");
    }

    fn commit(&self) {
        self.w.sh(&format!("{COMMIT}; echo later > expected/head/later"));
    }

    fn collect(&self) {
        self.w.sh(GC);
        assert_eq!(self.old_files(), [""; 0]);
    }

    /// Runs a command that the failpoint cuts short, in whichever process comes to it.
    fn crash(&mut self, point: &str, command: &str) {
        println!("dying at {point}");
        self.w.arm(point, "die");
        self.w.run(command);
        self.w.fired(point);
        if !self.is_project() {
            // This saves the wait for the dead service's lease to run out.
            self.w.sql("UPDATE leases SET expires_at_ms = 0");
            eventually("the service", || {
                self.w.revive_service();
                self.w.run("section agent list").status.success()
            });
        }
    }

    /// Merges the open proposal on the strength of its old approval, and commits the unsaved work.
    fn land(&self) {
        let commit = if self.is_project() {
            "section runs commit kept -m unsaved"
        } else {
            "section --as helper fs attach p drafts; section commit apply drafts -m unsaved --sync"
        };
        self.w.sh(&format!(
            "section proposal merge p $(cat ids/open); {commit}
             . {TESTS}/support/history.sh; edit expected/head open; edit expected/head unsaved
             section --as owner fs attach p work; section fs sync work; diff -r --no-dereference work expected/head"
        ));
        assert_eq!([self.log("many/300"), self.log("large")], ["open first", "unsaved third first"]);
        self.assert_sound();
    }

    /// Names the files among the records that hold bytes from the middle of `leaked`.
    fn holders_of_leak(&self) -> Vec<String> {
        self.copy_out();
        let leaked = fs::read(self.w.path("expected/second/leaked")).unwrap();
        let pattern: String = leaked[12_000..12_032].iter().map(|byte| format!("\\x{byte:02x}")).collect();
        let search = format!("LC_ALL=C grep -rlaP '{pattern}' copy/.section || test $? = 1");
        self.w.sh(&search).lines().map(str::to_owned).collect()
    }
}

fn assert_whole_at_every_stage(old: &Fixture) {
    let written = old.store_files();
    old.assert_whole();
    old.assert_holds("rejected");
    assert_eq!((old.store_files(), old.old_files()), (written.clone(), written.clone()), "reading converts nothing");

    old.prepare_commit();
    old.commit();
    old.assert_whole();
    old.assert_holds("rejected");
    assert_eq!(old.old_files(), written);

    old.collect();
    old.assert_whole();
    old.w.error("section fs attach p view --at $(cat ids/rejected)", 1, "proposal_closed");
    old.land();
}

#[test]
fn a_project_on_sqlite_is_whole_before_and_after_its_conversion() {
    assert_whole_at_every_stage(&Fixture::project());
}

#[test]
fn a_bucket_on_postgresql_is_whole_before_and_after_its_conversion() {
    assert_whole_at_every_stage(&Fixture::bucket());
}

#[test]
fn a_merge_may_be_the_first_writer() {
    let old = Fixture::project();
    old.land();
    old.collect();
    old.assert_sound();
}

#[test]
fn a_commit_that_version_1_left_pending_is_finished() {
    let w = Fixture::project().w;
    assert_eq!(w.read("home/sources/q/docs/f"), "before\n");
    w.sh("section commit repair q; section fs verify q");
    assert_eq!(w.read("home/sources/q/docs/f"), "after\n");

    let w = Fixture::project().w;
    w.sh("section fs gc q; section commit repair q; section fs verify q; section fs verify --source home/sources/q");
    assert_eq!(w.sh("cd home/sources/q; cat docs/f; find .section -path '*/packs/*'"), "after");
}

#[test]
fn a_projects_conversion_that_dies_anywhere_is_finished_by_the_next_commit() {
    for point in CONVERSION {
        let mut old = Fixture::project();
        old.prepare_commit();
        old.crash(point, COMMIT);
        old.assert_sound();
        old.commit();
        old.collect();
        old.w.sh("section fs verify p");
        assert_eq!([old.log("docs/gone"), old.log("later")], ["third first", "later"]);
    }
}

#[test]
fn a_projects_first_collection_that_dies_anywhere_is_finished_by_the_next() {
    for point in COLLECTION {
        let mut old = Fixture::project();
        old.crash(point, GC);
        old.assert_sound();
        old.collect();
        old.land();
    }
}

/// Each attempt starts from what the one before it left, and gets one step further.
#[test]
fn a_buckets_conversion_survives_a_death_at_every_step() {
    let mut old = Fixture::bucket();
    for point in CONVERSION.into_iter().chain(COLLECTION) {
        old.crash(point, GC);
        old.assert_sound();
    }
    old.collect();
    old.land();
}

#[test]
fn a_migration_of_sqlite_that_dies_changes_nothing() {
    let mut old = Fixture::project();
    let schema = "sqlite3 home/control/control.db 'PRAGMA user_version' .schema";
    let before = old.w.sh(schema);
    old.crash("upgrade.schema_changed", "section fs list");
    assert_eq!(old.w.sh(schema), before);
    old.assert_sound();
    assert!(before.starts_with("1\n") && old.w.sh(schema).starts_with("2\n"));
    old.land();
}

#[test]
fn a_migration_of_postgresql_that_dies_changes_nothing() {
    let old = Fixture::unserved_bucket();
    let (server, place) = (server_setting("SECTION_TEST_POSTGRES"), old.w.name());
    // The `\restrict` lines differ each time.
    let dump = format!("pg_dump -n {place} '{server}' | grep -v 'restrict '");
    let before = old.w.sh(&dump);
    old.w.arm("upgrade.schema_changed", "die");
    old.w.fails("SECTION_HOME=$PWD/service sectiond --config service.toml serve --addr 127.0.0.1:0");
    old.w.fired("the migration");
    assert_eq!(old.w.sh(&dump), before);
    let old = old.served();
    old.assert_sound();
    assert!(!before.contains("snapshot_holds") && old.w.sh(&dump).contains("snapshot_holds"));
}

#[test]
fn a_purge_leaves_the_bytes_in_no_file_of_either_version() {
    for (old, is_converted) in [(Fixture::project(), false), (Fixture::project(), true), (Fixture::bucket(), false)] {
        if is_converted {
            old.prepare_commit();
            old.commit();
        }
        assert_eq!(old.holders_of_leak().len(), 1 + usize::from(is_converted));
        old.w.sh("section fs purge p leaked --yes");
        assert_eq!((old.holders_of_leak(), old.old_files()), (vec![], vec![]));
        old.w
            .sh("section fs verify p; section fs verify --source copy; section fs attach p view --at $(cat ids/second)
                  diff -r --no-dereference -x leaked view expected/second");
        old.w.fails("cat view/leaked");
    }
}

#[test]
fn damage_in_old_history_blocks_no_commit_and_keeps_the_old_files() {
    let damages = [
        (
            "a small file",
            "grep -la 'the first wording' packs/*",
            "$(grep -abo 'the first wording' $file | cut -d: -f1)",
        ),
        ("a large file", "grep -la early objects/*", "3000000"),
        ("a directory", "echo packs/$(cat $OLDPWD/ids/first).trees", "20"),
    ];
    for (what, file, offset) in damages {
        println!("damaging {what}");
        let old = Fixture::project();
        let (w, written) = (&old.w, old.old_files());
        w.sh(&format!(
            "cd {}; file=$({file}); cp $file $OLDPWD/intact; echo $PWD/$file > $OLDPWD/damaged
             printf '#' | dd of=$file bs=1 seek={offset} conv=notrunc",
            old.records
        ));
        old.prepare_commit();
        old.commit();
        let complaint = format!("{} is damaged", w.sh("basename $(cat damaged)"));
        for command in ["section fs verify p", GC] {
            let said = w.fails(command);
            assert!(said.contains(&complaint), "{said}");
        }
        assert_eq!(old.old_files(), written);
        old.assert_holds("third open");

        // The file comes back from a backup.
        w.sh("cp intact $(cat damaged)");
        old.collect();
        old.assert_sound();
        old.assert_holds("first");
    }
}
