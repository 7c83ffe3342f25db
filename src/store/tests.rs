//! The store against a map of paths, on files in memory.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::diff::{Everything, NodeChange};
use super::edit::{self, Edit};
use super::object::{self, BLOCK, HEADER, ObjectFile, ObjectFiles, ObjectRef, Placement};
use super::reader::Store;
use super::tree::Node;
use super::{Change, Entry};
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::test_support::path;
use crate::{Code, RepoPath, Result};

type Model = BTreeMap<RepoPath, Entry>;

#[derive(Default)]
struct MemoryFiles(Mutex<HashMap<ObjectFile, Vec<u8>>>);

impl ObjectFiles for MemoryFiles {
    fn read_range(&self, file: ObjectFile, offset: u64, len: usize) -> Result<Vec<u8>> {
        let files = self.0.lock();
        let bytes = files.get(&file).ok_or_else(|| file.missing())?;
        Ok(bytes.get(offset as usize..offset as usize + len).ok_or_else(|| file.damaged())?.to_vec())
    }
}

impl MemoryFiles {
    fn put(&self, mut bytes: Vec<u8>) -> ObjectRef {
        let size = bytes.len() as u64;
        let hash = object::seal(&mut bytes);
        self.0.lock().insert(ObjectFile::Alone(hash), [HEADER, &bytes[..]].concat());
        ObjectRef { hash, size, place: Placement::Alone }
    }
}

fn new_store() -> (Store, Arc<MemoryFiles>) {
    let files = Arc::new(MemoryFiles::default());
    (Store::new(files.clone()), files)
}

fn file_entry(text: &str) -> Entry {
    Entry::File { hash: Hash::of(text), size: text.len() as u64, executable: false }
}

fn changes_between(old: &Model, new: &Model) -> Vec<Change> {
    let mut paths: Vec<&RepoPath> = old.keys().chain(new.keys()).collect();
    paths.sort();
    paths.dedup();
    let change =
        |path: &RepoPath| Change { path: path.clone(), old: old.get(path).cloned(), new: new.get(path).cloned() };
    paths.into_iter().map(change).filter(|change| change.old != change.new).collect()
}

fn apply(
    (store, files): &(Store, Arc<MemoryFiles>),
    root: Option<ObjectRef>,
    changes: Vec<Change>,
    height: u64,
) -> Result<Option<ObjectRef>> {
    let edit = |change: Change| {
        let content = match change.new {
            Some(Entry::File { hash, size, .. }) => Some(ObjectRef { hash, size, place: Placement::Alone }),
            _ => None,
        };
        Edit { change, content, only_if_empty: false }
    };
    let (edits, commit) = (changes.into_iter().map(edit).collect::<Vec<_>>(), CommitId::random());
    let edited = edit::apply(store, root, &edits, commit, height)?;
    files.0.lock().insert(ObjectFile::Trees(commit), edited.pack);
    Ok(edited.root)
}

/// The names include some that sort on either side of a slash.
fn random_path(random: &mut fastrand::Rng) -> RepoPath {
    let names: Vec<&str> = (0..random.usize(1..4)).map(|_| ["a", "a-", "a0", "b"][random.usize(..4)]).collect();
    path(&names.join("/"))
}

fn change_at_random(model: &mut Model, random: &mut fastrand::Rng) {
    let target = random_path(random);
    model.retain(|path, _| !path.is_within(&target));
    let entry = match random.usize(..6) {
        0 => return,
        1 => Entry::Dir,
        2 => Entry::Symlink { target: "elsewhere".into() },
        _ => file_entry(&random.u8(..4).to_string()),
    };
    model.extend(target.ancestors().map(|dir| (dir, Entry::Dir)));
    model.insert(target, entry);
}

#[test]
fn random_edits_give_the_trees_and_the_differences_that_a_map_does() {
    for seed in 0..20 {
        let (both, mut random) = (new_store(), fastrand::Rng::with_seed(seed));
        let store = &both.0;
        let (mut history, mut changed_at) = (vec![(None, Model::new())], HashMap::new());
        for height in 1..=25 {
            let step = format!("seed {seed}, commit {height}");
            let (parent, before) = history.last().unwrap().clone();
            let mut model = before.clone();
            for _ in 0..random.usize(1..4) {
                change_at_random(&mut model, &mut random);
            }
            let changes = changes_between(&before, &model);
            for change in &changes {
                changed_at.extend(change.path.ancestors().chain([change.path.clone()]).map(|path| (path, height)));
            }
            let root = apply(&both, parent, changes, height).unwrap_or_else(|error| panic!("{step}: {error}"));

            for (path, entry) in &model {
                let child = store.nearest(root, path).unwrap().0.unwrap();
                assert_eq!(child.node.entry(), *entry, "{step}: the entry of `{path}`");
                assert_eq!(child.changed_at, changed_at[path], "{step}: the last change to `{path}`");
            }
            let probe = random_path(&mut random);
            let found = store.find(root, &probe).unwrap();
            assert_eq!(found.as_ref().map(Node::entry).as_ref(), model.get(&probe), "{step}: looking up `{probe}`");

            let (earlier_root, earlier) = &history[random.usize(..history.len())];
            let (expected, top) = (changes_between(earlier, &model), RepoPath::root());
            let diff = store.diff(&Everything, *earlier_root, root, &top).unwrap();
            assert_eq!(diff.iter().map(NodeChange::change).collect::<Vec<_>>(), expected, "{step}: the whole diff");

            let mut rest = Vec::new();
            let mut note = |change: NodeChange| {
                rest.push(change.change());
                Ok(true)
            };
            store.walk_diff(&Everything, *earlier_root, root, &top, Some(&probe), &mut note).unwrap();
            let expected: Vec<Change> = expected.into_iter().filter(|change| change.path > probe).collect();
            assert_eq!(rest, expected, "{step}: the diff after `{probe}`");
            history.push((root, model));
        }
    }
}

#[test]
fn an_edit_applies_to_a_later_tree_only_if_its_path_is_untouched() {
    let both = new_store();
    let change = |name: &str, old: Option<&str>, new: Option<&str>| Change {
        path: path(name),
        old: old.map(file_entry),
        new: new.map(file_entry),
    };
    let base = apply(&both, None, vec![change("a", None, Some("1")), change("b", None, Some("1"))], 1).unwrap();
    let head = apply(&both, base, vec![change("a", Some("1"), Some("2"))], 2).unwrap();

    let rebased = apply(&both, head, vec![change("b", Some("1"), None)], 3).expect("another path rebases");
    assert_eq!(both.0.find(rebased, &path("b")).unwrap(), None, "the rebased removal is made");
    assert_eq!(
        apply(&both, head, vec![change("a", Some("1"), Some("2"))], 3).unwrap(),
        head,
        "an equal edit is no change"
    );
    for (what, stale) in [
        ("another edit", change("a", Some("1"), Some("3"))),
        ("a removal", change("a", Some("1"), None)),
        ("a file beneath a file", change("a/c", None, Some("1"))),
    ] {
        let code = apply(&both, head, vec![stale], 3).err().map(|error| error.code());
        assert_eq!(code, Some(Code::StaleBase), "{what} of the changed path");
    }
}

#[test]
fn a_ranged_read_gives_the_right_bytes_or_names_the_damage() {
    let ((store, files), mut random) = (new_store(), fastrand::Rng::with_seed(1));
    for size in [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 7] {
        let mut bytes = vec![0; size as usize];
        random.fill(&mut bytes);
        let object = files.put(bytes.clone());
        for _ in 0..20 {
            let (offset, len) = (random.u64(..=size), random.u64(..=size + 1));
            let expected = &bytes[offset as usize..(offset + len).min(size) as usize];
            assert!(store.read(&object, offset, len).unwrap() == expected, "{len} bytes from {offset} of {size}");
        }
    }

    let object = files.put(vec![7; 3 * BLOCK as usize]);
    files.0.lock().get_mut(&object.location().0).unwrap()[HEADER.len() + BLOCK as usize] ^= 1;
    let code = |offset| store.read(&object, offset, 10).err().map(|error| error.code());
    assert_eq!(code(0), None, "reading a sound block of a damaged file");
    assert_eq!(code(BLOCK + 100), Some(Code::MalformedSharedMetadata), "reading the damaged block");
    files.0.lock().clear();
    assert_eq!(code(0), Some(Code::MissingCommitSnapshot), "reading a missing file");
}
