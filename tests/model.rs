//! Several working copies under random operations, against a plain in-memory model. No edit may ever be lost.
//!
//! A file is a few numbered slots between fixed lines, so the model can tell exactly what a text merge must give.
//! `SECTION_MODEL_SEEDS=200` runs more seeds than the usual handful.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;

use fastrand::Rng;
use serde_json::Value;

use crate::support::*;

const DIRS: [&str; 6] = ["", "a/", "a/b/", "c/", "c/b/", "c/a/"];
const COPIES: [&str; 3] = ["A", "B", "C"];

#[derive(Clone, Copy, Debug, PartialEq)]
struct Doc {
    slots: [u32; 3],
    executable: bool,
}

type Files = BTreeMap<String, Doc>;

impl Doc {
    fn item(self) -> Item {
        let part = |(slot, value)| format!("before {slot}\nslot {slot} = {value}\nafter {slot}\n");
        Item::File { text: self.slots.into_iter().enumerate().map(part).collect(), executable: self.executable }
    }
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

struct Model {
    world: World,
    random: Rng,
    next_value: u32,
    head: Files,
    /// The backing source, with its outside edits.
    disk: Files,
    bases: [Files; 3],
    copies: [Files; 3],
}

impl Model {
    fn any_path(&mut self) -> String {
        format!("{}{}", self.random.choice(DIRS).unwrap(), self.random.choice(["f", "g"]).unwrap())
    }

    fn edited(&mut self, old: Option<Doc>) -> Doc {
        self.next_value += 1;
        let mut doc = old.unwrap_or(Doc { slots: [self.next_value; 3], executable: false });
        doc.slots[self.random.usize(..3)] = self.next_value;
        doc
    }

    fn write(&mut self, root: &str, path: &str, doc: Doc) {
        let (file, Item::File { text, executable }) = (self.world.path(root).join(path), doc.item()) else { return };
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        let written = if self.random.bool() { file.with_extension("tmp") } else { file.clone() };
        fs::write(&written, text).unwrap();
        fs::set_permissions(&written, fs::Permissions::from_mode(if executable { 0o755 } else { 0o644 })).unwrap();
        fs::rename(written, file).unwrap();
    }

    fn change_files(&mut self, who: usize) {
        let (root, path, other) = (self.world.path(COPIES[who]), self.any_path(), self.any_path());
        let (dir, new_dir) = (self.random.choice(&DIRS[1..]).unwrap(), self.random.choice(&DIRS[1..]).unwrap());
        let old = self.copies[who].get(&path).copied();
        println!("{}: {path} {other} {dir} {new_dir}", COPIES[who]);
        match (self.random.u8(..12), old) {
            (0, Some(_)) => {
                fs::remove_file(root.join(&path)).unwrap();
                self.copies[who].remove(&path);
            }
            (1, Some(doc)) => {
                fs::set_permissions(
                    root.join(&path),
                    fs::Permissions::from_mode(if doc.executable { 0o644 } else { 0o755 }),
                )
                .unwrap();
                self.copies[who].insert(path, Doc { executable: !doc.executable, ..doc });
            }
            (2, Some(doc)) => {
                fs::create_dir_all(root.join(&other).parent().unwrap())
                    .and_then(|()| fs::rename(root.join(&path), root.join(&other)))
                    .unwrap();
                self.copies[who].remove(&path);
                self.copies[who].insert(other, doc);
            }
            (3, _) if root.join(dir).exists() => {
                fs::remove_dir_all(root.join(dir)).unwrap();
                self.copies[who].retain(|path, _| !path.starts_with(dir));
            }
            (4 | 5, _) if root.join(dir).exists() && !root.join(new_dir).exists() && !new_dir.starts_with(dir) => {
                fs::create_dir_all(root.join(new_dir).parent().unwrap())
                    .and_then(|()| fs::rename(root.join(dir), root.join(new_dir)))
                    .unwrap();
                let moved = |(path, doc): (String, Doc)| {
                    (path.strip_prefix(dir).map_or(path.clone(), |rest| format!("{new_dir}{rest}")), doc)
                };
                self.copies[who] = std::mem::take(&mut self.copies[who]).into_iter().map(moved).collect();
            }
            _ => {
                let doc = self.edited(old);
                self.write(COPIES[who], &path, doc);
                self.copies[who].insert(path, doc);
            }
        }
    }

    /// Merges in the model, expects the same conflicts from the real sync, and settles each at random.
    fn sync(&mut self, who: usize) {
        let found = self.world.json(&format!("section fs sync {}", COPIES[who]))["conflicts"].take();
        let mut conflicts = BTreeSet::new();
        for path in differing(&self.bases[who], &self.head) {
            let [base, ours, theirs] =
                [&self.bases[who], &self.copies[who], &self.head].map(|files| files.get(&path).copied());
            let merged = merge(base, ours, theirs).unwrap_or_else(|| {
                let (take, doc) = if self.random.bool() { ("ours", ours) } else { ("theirs", theirs) };
                self.world.sh(&format!("section fs resolve {}/{path} --take {take}", COPIES[who]));
                conflicts.insert(path.clone());
                doc
            });
            set(&mut self.copies[who], &path, merged);
        }
        assert_eq!(BTreeSet::from_iter(field(&found, "path")), conflicts);
        self.bases[who] = self.head.clone();
    }

    fn commit(&mut self, who: usize) {
        let output = self.world.run(&format!("section commit apply {} -m step --sync --json", COPIES[who]));
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        let mut landing = Some(self.head.clone());
        for path in differing(&self.bases[who], &self.copies[who]) {
            let [base, ours, theirs] =
                [&self.bases[who], &self.copies[who], &self.head].map(|files| files.get(&path).copied());
            landing = landing.zip(merge(base, ours, theirs)).map(|(mut files, doc)| {
                set(&mut files, &path, doc);
                files
            });
        }
        let outside = differing(&self.head, &self.disk);
        let touches_drift = |files: &Files| !differing(&self.head, files).is_disjoint(&outside);
        match (answer["error"]["code"].as_str(), landing) {
            (None, Some(landed)) if !touches_drift(&landed) => {
                differing(&self.head, &landed)
                    .iter()
                    .for_each(|path| set(&mut self.disk, path, landed.get(path).copied()));
                (self.head, self.bases[who], self.copies[who]) = (landed.clone(), landed.clone(), landed);
                self.world.assert_clean(COPIES[who]);
            }
            (Some("empty_commit"), Some(landed)) if landed == self.head => self.sync(who),
            (Some("remote_drift"), Some(landed)) if touches_drift(&landed) => self.sync(who),
            (Some("merge_conflict"), None) => self.sync(who),
            (_, expected) => panic!("the model expected {expected:?}, and got {answer}"),
        }
    }

    fn step(&mut self) {
        let (who, action) = (self.random.usize(..3), self.random.u8(..40));
        let (dir, agent) = (COPIES[who], ["alice", "bob", "carol"][who]);
        println!("step {action} in {dir}");
        match action {
            0..6 => self.commit(who),
            6..9 => self.sync(who),
            9 => {
                self.world.kill_daemon(dir);
                self.world.sh(&format!("section commit status {dir}"));
            }
            10 => {
                self.world.sh(&format!("section fs detach {dir}; section --as {agent} fs attach p {dir}"));
                self.sync(who);
            }
            11 => {
                let path = self.random.choice(self.disk.keys()).cloned().unwrap_or("f".to_owned());
                let doc = self.edited(self.disk.get(&path).copied());
                self.write(SOURCE, &path, doc);
                self.disk.insert(path, doc);
            }
            12 if self.disk != self.head => {
                self.world.sh("section fs drift p --adopt -m outside");
                self.head = self.disk.clone();
            }
            13 => {
                self.world.sh("section fs drift p --discard");
                self.disk = self.head.clone();
            }
            14 => {
                let paths = self.world.json(&format!("section commit status {dir}"))["paths"].take();
                let files =
                    field(&paths, "path").into_iter().zip(field(&paths, "kind")).filter(|(_, kind)| kind == "file");
                assert_eq!(
                    BTreeSet::from_iter(files.map(|(path, _)| path)),
                    differing(&self.bases[who], &self.copies[who])
                );
            }
            _ => self.change_files(who),
        }
        // Looking loads every directory, so most steps leave the working copy as lazy as it was.
        if self.random.u8(..4) == 0 {
            self.check(dir, &self.copies[who]);
        }
        self.check(SOURCE, &self.disk);
    }

    fn check(&self, dir: &str, files: &Files) {
        let mut found = snapshot(&self.world.path(dir));
        found.retain(|_, item| *item != Item::Dir);
        assert_eq!(found, files.iter().map(|(path, doc)| (path.clone(), doc.item())).collect(), "in {dir}");
    }
}

#[test]
fn no_edit_is_ever_lost() {
    for seed in 0..std::env::var("SECTION_MODEL_SEEDS").map_or(6, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        let world = World::shared(":");
        world.sh("section fs grant p carol --role writer; section --as carol fs attach p C --mode copy");
        let (head, disk, bases, copies) = Default::default();
        let mut model = Model { world, random: Rng::with_seed(seed), next_value: 0, head, disk, bases, copies };
        (0..250).for_each(|_| model.step());

        model.world.sh("section fs drift p --discard");
        model.disk = model.head.clone();
        for who in 0..3 {
            model.sync(who);
            model.commit(who);
        }
        for (who, dir) in COPIES.into_iter().enumerate() {
            model.sync(who);
            model.check(dir, &model.head);
            model.world.assert_same(dir, SOURCE);
        }
    }
}
