//! Several working copies under random operations, against a plain in-memory model. No edit may ever be lost.
//!
//! A file is a few numbered slots between fixed lines, so the model can tell exactly what a text merge must give.
//! The library's tests run this in process, and the black-box tests run it on real mounts.
//! `SECTION_MODEL_SEEDS=200` runs more seeds than the usual handful.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

/// Each file's path, with its text and whether it is executable.
pub type Contents = BTreeMap<String, (String, bool)>;

/// A working copy or a backing directory, as a program sees it. Directories are made as they are needed.
pub trait Tree {
    fn write(&self, path: &str, text: &str);
    fn set_executable(&self, path: &str, executable: bool);
    fn rename(&self, from: &str, to: &str);
    /// Removes a file, or a directory with all that it holds.
    fn remove(&self, path: &str);
    fn has(&self, path: &str) -> bool;
    fn contents(&self) -> Contents;
}

/// One FS with three working copies, which are numbered from 0.
pub trait System {
    fn copy(&self, who: usize) -> &dyn Tree;
    fn backing_dir(&self) -> &dyn Tree;
    /// Gives the paths that are in conflict.
    fn sync(&self, who: usize) -> BTreeSet<String>;
    fn resolve(&self, who: usize, path: &str, take: &str);
    /// Commits, and merges if need be. A refusal is given by its code.
    fn commit(&self, who: usize) -> Result<(), String>;
    /// Gives each uncommitted path, with whether it is a file.
    fn status(&self, who: usize) -> Vec<(String, bool)>;
    fn crash_and_recover(&mut self, who: usize);
    fn detach_and_attach(&mut self, who: usize);
    fn adopt_drift(&self);
    fn discard_drift(&self);
}

pub struct Directory(pub PathBuf);

impl Directory {
    fn with_parents(&self, path: &str) -> PathBuf {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn add_contents(&self, dir: &Path, contents: &mut Contents) {
        for entry in fs::read_dir(dir).unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != ".section") {
            let (path, found) = (entry.path(), entry.metadata().unwrap());
            if found.is_dir() {
                self.add_contents(&path, contents);
            } else {
                let file = (fs::read_to_string(&path).unwrap(), found.permissions().mode() & 0o100 != 0);
                contents.insert(path.strip_prefix(&self.0).unwrap().display().to_string(), file);
            }
        }
    }
}

impl Tree for Directory {
    fn write(&self, path: &str, text: &str) {
        fs::write(self.with_parents(path), text).unwrap();
    }

    fn set_executable(&self, path: &str, executable: bool) {
        let mode = if executable { 0o755 } else { 0o644 };
        fs::set_permissions(self.0.join(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.0.join(from), self.with_parents(to)).unwrap();
    }

    fn remove(&self, path: &str) {
        let path = self.0.join(path);
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.unwrap();
    }

    fn has(&self, path: &str) -> bool {
        self.0.join(path).exists()
    }

    fn contents(&self) -> Contents {
        let mut contents = Contents::new();
        self.add_contents(&self.0, &mut contents);
        contents
    }
}

const DIRS: [&str; 6] = ["", "a/", "a/b/", "c/", "c/b/", "c/a/"];

#[derive(Clone, Copy, Debug, PartialEq)]
struct Doc {
    slots: [u32; 3],
    executable: bool,
}

type Files = BTreeMap<String, Doc>;

impl Doc {
    fn text(self) -> String {
        let part = |(slot, value)| format!("before {slot}\nslot {slot} = {value}\nafter {slot}\n");
        self.slots.into_iter().enumerate().map(part).collect()
    }

    /// Editors either write in place, or rename a new file over the old one.
    fn save(self, tree: &dyn Tree, path: &str, by_rename: bool) {
        let written = if by_rename { format!("{path}.tmp") } else { path.to_owned() };
        tree.write(&written, &self.text());
        tree.set_executable(&written, self.executable);
        tree.rename(&written, path);
    }
}

#[track_caller]
fn check(tree: &dyn Tree, files: &Files, what: &str) {
    let expected = files.iter().map(|(path, doc)| (path.clone(), (doc.text(), doc.executable)));
    assert_eq!(tree.contents(), expected.collect(), "{what}");
}

/// `None` is a conflict.
fn pick<T: PartialEq>(base: T, ours: T, theirs: T) -> Option<T> {
    if ours == base { Some(theirs) } else { (theirs == base || theirs == ours).then_some(ours) }
}

fn merge(base: Option<Doc>, ours: Option<Doc>, theirs: Option<Doc>) -> Option<Option<Doc>> {
    pick(base, ours, theirs).or_else(|| {
        let (base, ours, theirs) = (base.unwrap_or(Doc { slots: [0; 3], executable: false }), ours?, theirs?);
        let slot = |at: usize| pick(base.slots[at], ours.slots[at], theirs.slots[at]);
        Some(Some(Doc {
            slots: [slot(0)?, slot(1)?, slot(2)?],
            executable: pick(base.executable, ours.executable, theirs.executable)?,
        }))
    })
}

fn set(files: &mut Files, path: &str, doc: Option<Doc>) {
    match doc {
        Some(doc) => files.insert(path.to_owned(), doc),
        None => files.remove(path),
    };
}

fn differing(a: &Files, b: &Files) -> BTreeSet<String> {
    a.keys().chain(b.keys()).filter(|path| a.get(*path) != b.get(*path)).cloned().collect()
}

struct Model<S> {
    system: S,
    /// This names the seed and the step, for failures.
    step: String,
    random: Rng,
    next_value: u32,
    head: Files,
    /// The backing source, with its outside edits.
    disk: Files,
    bases: [Files; 3],
    copies: [Files; 3],
}

impl<S: System> Model<S> {
    fn any_path(&mut self) -> String {
        format!("{}{}", self.random.choice(DIRS).unwrap(), self.random.choice(["f", "g"]).unwrap())
    }

    fn edited(&mut self, old: Option<Doc>) -> Doc {
        self.next_value += 1;
        let mut doc = old.unwrap_or(Doc { slots: [self.next_value; 3], executable: false });
        doc.slots[self.random.usize(..3)] = self.next_value;
        doc
    }

    fn change_files(&mut self, who: usize) {
        let (path, other) = (self.any_path(), self.any_path());
        let (dir, new_dir) = (self.random.choice(&DIRS[1..]).unwrap(), self.random.choice(&DIRS[1..]).unwrap());
        let old = self.copies[who].get(&path).copied();
        let edited = self.edited(old);
        let (tree, files) = (self.system.copy(who), &mut self.copies[who]);
        match (self.random.u8(..12), old) {
            (0, Some(_)) => {
                tree.remove(&path);
                files.remove(&path);
            }
            (1, Some(doc)) => {
                tree.set_executable(&path, !doc.executable);
                files.insert(path, Doc { executable: !doc.executable, ..doc });
            }
            (2, Some(doc)) => {
                tree.rename(&path, &other);
                files.remove(&path);
                files.insert(other, doc);
            }
            (3, _) if tree.has(dir) => {
                tree.remove(dir);
                files.retain(|path, _| !path.starts_with(dir));
            }
            (4 | 5, _) if tree.has(dir) && !tree.has(new_dir) && !new_dir.starts_with(dir) => {
                tree.rename(dir, new_dir);
                let moved = |(path, doc): (String, Doc)| {
                    (path.strip_prefix(dir).map_or(path.clone(), |rest| format!("{new_dir}{rest}")), doc)
                };
                *files = std::mem::take(files).into_iter().map(moved).collect();
            }
            _ => {
                edited.save(tree, &path, self.random.bool());
                files.insert(path, edited);
            }
        }
    }

    /// Gives the base's version of a path, the working copy's and the head's.
    fn versions(&self, who: usize, path: &str) -> [Option<Doc>; 3] {
        [&self.bases[who], &self.copies[who], &self.head].map(|files| files.get(path).copied())
    }

    /// Merges in the model, expects the same conflicts from the real sync, and settles each at random.
    fn sync(&mut self, who: usize) {
        let (found, mut conflicts) = (self.system.sync(who), BTreeSet::new());
        for path in differing(&self.bases[who], &self.head) {
            let [base, ours, theirs] = self.versions(who, &path);
            let merged = merge(base, ours, theirs).unwrap_or_else(|| {
                let (take, doc) = if self.random.bool() { ("ours", ours) } else { ("theirs", theirs) };
                self.system.resolve(who, &path, take);
                conflicts.insert(path.clone());
                doc
            });
            set(&mut self.copies[who], &path, merged);
        }
        assert_eq!(found, conflicts, "{}: the conflicts of a sync", self.step);
        self.bases[who] = self.head.clone();
    }

    /// Gives the head that a commit would make, or `None` for a conflict.
    fn head_after_commit(&self, who: usize) -> Option<Files> {
        let mut head = self.head.clone();
        for path in differing(&self.bases[who], &self.copies[who]) {
            let [base, ours, theirs] = self.versions(who, &path);
            set(&mut head, &path, merge(base, ours, theirs)?);
        }
        Some(head)
    }

    fn commit(&mut self, who: usize) {
        let (outcome, outside) = (self.system.commit(who), differing(&self.head, &self.disk));
        let touches_drift = |files: &Files| !differing(&self.head, files).is_disjoint(&outside);
        match (outcome.as_ref().map_err(String::as_str), self.head_after_commit(who)) {
            (Ok(()), Some(landed)) if !touches_drift(&landed) => {
                for path in differing(&self.head, &landed) {
                    set(&mut self.disk, &path, landed.get(&path).copied());
                }
                (self.head, self.bases[who], self.copies[who]) = (landed.clone(), landed.clone(), landed);
                assert_eq!(self.system.status(who), [], "{}: the status after a commit", self.step);
            }
            (Err("empty_commit"), Some(landed)) if landed == self.head => self.sync(who),
            (Err("remote_drift"), Some(landed)) if touches_drift(&landed) => self.sync(who),
            (Err("merge_conflict"), None) => self.sync(who),
            (_, expected) => panic!("{}: the model expected {expected:?}, and got {outcome:?}", self.step),
        }
    }

    fn take_step(&mut self, seed: u64, number: usize) {
        let (who, action) = (self.random.usize(..3), self.random.u8(..40));
        self.step = format!("seed {seed}, step {number}, action {action} in working copy {who}");
        println!("{}", self.step);
        match action {
            0..6 => self.commit(who),
            6..9 => self.sync(who),
            9 => self.system.crash_and_recover(who),
            10 => {
                self.system.detach_and_attach(who);
                self.sync(who);
            }
            11 => {
                let path = self.random.choice(self.disk.keys()).cloned().unwrap_or("f".to_owned());
                let doc = self.edited(self.disk.get(&path).copied());
                doc.save(self.system.backing_dir(), &path, self.random.bool());
                self.disk.insert(path, doc);
            }
            12 if self.disk != self.head => {
                self.system.adopt_drift();
                self.head = self.disk.clone();
            }
            13 => {
                self.system.discard_drift();
                self.disk = self.head.clone();
            }
            14 => {
                let files = self.system.status(who).into_iter().filter(|(_, is_file)| *is_file).map(|(path, _)| path);
                let expected = differing(&self.bases[who], &self.copies[who]);
                assert_eq!(files.collect::<BTreeSet<_>>(), expected, "{}: the status", self.step);
            }
            _ => self.change_files(who),
        }
        // Looking loads every directory, so most steps leave the working copy as lazy as it was.
        if self.random.u8(..4) == 0 {
            check(self.system.copy(who), &self.copies[who], &self.step);
        }
        check(self.system.backing_dir(), &self.disk, &format!("{}: the backing directory", self.step));
    }
}

pub fn seeds(usual_count: u64) -> std::ops::Range<u64> {
    0..std::env::var("SECTION_MODEL_SEEDS").map_or(usual_count, |count| count.parse().unwrap())
}

/// Takes random steps on a system whose FS is empty, and then has every working copy commit and sync.
pub fn run<S: System>(system: S, seed: u64) -> S {
    let (step, head, disk, bases, copies) = Default::default();
    let mut model = Model { system, step, random: Rng::with_seed(seed), next_value: 0, head, disk, bases, copies };
    for number in 0..250 {
        model.take_step(seed, number);
    }

    model.step = format!("seed {seed}, at the end");
    model.system.discard_drift();
    model.disk = model.head.clone();
    for who in 0..3 {
        model.sync(who);
        model.commit(who);
    }
    for who in 0..3 {
        model.sync(who);
        check(model.system.copy(who), &model.head, &model.step);
    }
    model.system
}
