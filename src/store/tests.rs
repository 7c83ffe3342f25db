//! The store against a map of paths, on files in memory.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::block::{OpenBlock, StoredBlock};
use super::content::{self, Part};
use super::diff::{Everything, NodeChange};
use super::edit::{self, Edit};
use super::files::{INDEXES, ObjectFile, ObjectFiles, PACKS, is_damage};
use super::object::ObjectRef;
use super::pack::{Contents, PackWriter};
use super::reader::Store;
use super::tree::Node;
use super::{Change, Entry};
use crate::base::hash::Hash;
use crate::base::ids::PackId;
use crate::test_support::path;
use crate::{Code, RepoPath, Result};

type Model = BTreeMap<RepoPath, Entry>;

#[derive(Default)]
struct MemoryFiles(Mutex<BTreeMap<String, Vec<u8>>>);

impl ObjectFiles for MemoryFiles {
    fn read_range(&self, file: ObjectFile, offset: u64, len: usize) -> Result<Vec<u8>> {
        let files = self.0.lock();
        let bytes = files.get(&file.key()).ok_or_else(|| file.missing())?;
        Ok(bytes.get(offset as usize..offset as usize + len).ok_or_else(|| file.damaged())?.to_vec())
    }

    fn record_size(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.0.lock().get(key).map(|bytes| bytes.len() as u64))
    }

    fn list_records(&self, dir: &str) -> Result<Vec<String>> {
        Ok(self.0.lock().keys().filter(|key| key.starts_with(dir)).cloned().collect())
    }
}

fn new_store() -> (Store, Arc<MemoryFiles>) {
    let files = Arc::new(MemoryFiles::default());
    (Store::new(files.clone()), files)
}

/// Stores a pack, and an index file for it, as a writer does.
fn put_pack<T>((store, files): &(Store, Arc<MemoryFiles>), fill: impl FnOnce(&PackWriter) -> T) -> T {
    let (file, id) = (tempfile::NamedTempFile::new().unwrap(), PackId::random());
    let pack = PackWriter::new(file.reopen().unwrap()).unwrap();
    let outcome = fill(&pack);
    store.index.add_pack(id, Contents { objects: pack.flush().unwrap(), is_damaged: false }).unwrap();
    files.0.lock().insert(ObjectFile::Pack(id).key(), std::fs::read(file).unwrap());
    let merged = store.index.merge(&[id], None).unwrap();
    files.0.lock().retain(|key, _| !merged.replaces.iter().any(|old| ObjectFile::Index(*old).key() == *key));
    let bytes = merged.table.encode().unwrap();
    files.0.lock().insert(ObjectFile::Index(merged.id).key(), bytes);
    store.index.note_saved(merged).unwrap();
    outcome
}

fn put_file(both: &(Store, Arc<MemoryFiles>), bytes: &[u8]) -> ObjectRef {
    put_pack(both, |pack| content::write(pack, bytes, bytes.len() as u64, |_| true).unwrap())
}

fn random_bytes(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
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

fn edit(store: &Store, root: Option<ObjectRef>, changes: Vec<Change>) -> Result<edit::Edited> {
    edit::apply(
        store,
        root,
        &changes.into_iter().map(|change| Edit { change, only_if_empty: false }).collect::<Vec<_>>(),
    )
}

fn apply(both: &(Store, Arc<MemoryFiles>), root: Option<ObjectRef>, changes: Vec<Change>) -> Result<Option<ObjectRef>> {
    let edited = edit(&both.0, root, changes)?;
    put_pack(both, |pack| edited.pieces.0.iter().for_each(|(hash, bytes)| pack.add_metadata(*hash, bytes).unwrap()));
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
        let mut history = vec![(None, Model::new())];
        for height in 1..=25 {
            let step = format!("seed {seed}, commit {height}");
            let (parent, before) = history.last().unwrap().clone();
            let mut model = before.clone();
            for _ in 0..random.usize(1..4) {
                change_at_random(&mut model, &mut random);
            }
            let changes = changes_between(&before, &model);
            let root = apply(&both, parent, changes).unwrap_or_else(|error| panic!("{step}: {error}"));
            let at_once = edit(store, None, changes_between(&Model::new(), &model)).unwrap().root;
            assert_eq!(root, at_once, "{step}: a tree's hash does not depend on its history");

            for (path, entry) in &model {
                assert_eq!(store.find(root, path).unwrap().unwrap().entry(), *entry, "{step}: the entry of `{path}`");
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
    let base = apply(&both, None, vec![change("a", None, Some("1")), change("b", None, Some("1"))]).unwrap();
    let head = apply(&both, base, vec![change("a", Some("1"), Some("2"))]).unwrap();

    let rebased = apply(&both, head, vec![change("b", Some("1"), None)]).expect("another path rebases");
    assert_eq!(both.0.find(rebased, &path("b")).unwrap(), None, "the rebased removal is made");
    assert_eq!(
        apply(&both, head, vec![change("a", Some("1"), Some("2"))]).unwrap(),
        head,
        "an equal edit is no change"
    );
    for (what, stale) in [
        ("another edit", change("a", Some("1"), Some("3"))),
        ("a removal", change("a", Some("1"), None)),
        ("a file beneath a file", change("a/c", None, Some("1"))),
    ] {
        let code = apply(&both, head, vec![stale]).err().map(|error| error.code());
        assert_eq!(code, Some(Code::StaleBase), "{what} of the changed path");
    }
}

#[test]
fn a_large_directory_is_the_same_however_it_came_about() {
    let (both, mut random) = (new_store(), fastrand::Rng::with_seed(3));
    let (store, mut root, mut model) = (&both.0, None, Model::new());
    // It grows and shrinks across the sizes at which leaves and branches are cut.
    for (round, wanted) in [200, 257, 256, 300, 2000, 1990, 20_000, 19_999, 20_003, 900, 255, 0].into_iter().enumerate()
    {
        let before = model.clone();
        let surplus = before.len().saturating_sub(wanted);
        for gone in random.choose_multiple(before.keys(), surplus) {
            model.remove(gone);
        }
        while model.len() < wanted {
            model.insert(path(&format!("n{}", random.u32(..))), file_entry(&round.to_string()));
        }
        let (old_root, changes) = (root, changes_between(&before, &model));
        root = apply(&both, root, changes.clone()).unwrap();

        assert_eq!(root, edit(store, None, changes_between(&Model::new(), &model)).unwrap().root, "{wanted} at once");
        let diff = store.diff(&Everything, old_root, root, &RepoPath::root()).unwrap();
        assert!(diff.iter().map(NodeChange::change).eq(changes), "the diff on the way to {wanted}");
        assert!(store.tree(root).unwrap().0.iter().map(|it| it.name.as_str()).eq(model.keys().map(RepoPath::as_str)));
        for (name, entry) in model.iter().step_by(97) {
            assert_eq!(store.find(root, name).unwrap().unwrap().entry(), *entry, "`{name}` among {wanted}");
        }
    }
}

#[test]
fn removing_the_name_that_starts_a_leaf_joins_it_to_the_one_before() {
    let both = new_store();
    let mut model: Model = (0..1500).map(|number| (path(&format!("n{number}")), file_entry("x"))).collect();
    let mut root = apply(&both, None, changes_between(&Model::new(), &model)).unwrap();
    for stride in [3, 1] {
        let before = model.clone();
        for leaf in both.0.leaves(root).unwrap().iter().step_by(stride) {
            model.remove(&path(&leaf.first));
        }
        root = apply(&both, root, changes_between(&before, &model)).unwrap();
        assert_eq!(root, edit(&both.0, None, changes_between(&Model::new(), &model)).unwrap().root);
    }
}

#[test]
fn a_ranged_read_gives_the_right_bytes() {
    let (both, mut random) = (new_store(), fastrand::Rng::with_seed(1));
    for size in [0, 1, 65_535, 65_536, 65_537, 131_073, (4 << 20) - 1, 4 << 20, (4 << 20) + 1, 30_000_000] {
        let mut bytes = random_bytes(size, size as usize);
        bytes[size as usize / 2..size as usize / 4 * 3 + size as usize % 4 / 2].fill(0);
        let file = put_file(&both, &bytes);
        assert_eq!((file.hash, file.size), (Hash::of(&bytes), size));
        for _ in 0..20 {
            let (offset, len) = (random.u64(..=size), random.u64(..=size.min(400_000) + 1));
            let expected = &bytes[offset as usize..(offset + len).min(size) as usize];
            assert!(both.0.read(&file, offset, len).unwrap() == expected, "{len} bytes from {offset} of {size}");
        }
    }
}

fn chunks_of(bytes: &[u8], size_hint: u64) -> Vec<Part> {
    let mut chunks = Vec::new();
    let note = |chunk| {
        chunks.push(chunk);
        false
    };
    put_pack(&new_store(), |pack| content::write(pack, bytes, size_hint, note).unwrap());
    chunks
}

#[test]
fn the_cuts_follow_the_content_and_never_change() {
    let bytes: Vec<u8> = (0..300_000u32).flat_map(|number| Hash::of(number.to_le_bytes()).0).collect();
    let chunks = chunks_of(&bytes, bytes.len() as u64);
    let sizes: Vec<u64> = chunks.iter().map(|chunk| chunk.size).collect();
    assert_eq!((sizes.len(), &sizes[..4]), (229, &[57162, 40344, 34076, 65793][..]), "stored lists rely on these cuts");
    assert_eq!(chunks_of(&bytes, 10), chunks, "the expected size makes no difference");

    let edited = [&bytes[..1_000_000], b"inserted", &bytes[1_000_000..]].concat();
    let known: HashSet<Hash> = chunks.iter().map(|chunk| chunk.hash).collect();
    let new = chunks_of(&edited, edited.len() as u64).iter().filter(|chunk| !known.contains(&chunk.hash)).count();
    assert!((1..=3).contains(&new), "an insertion made {new} new chunks");
}

#[test]
fn damage_anywhere_gives_an_error_or_the_right_bytes_and_an_index_is_never_needed() {
    let (both, mut random) = (new_store(), fastrand::Rng::with_seed(2));
    let mut contents: Vec<Vec<u8>> = (0..1500).map(|number| format!("file {number}").into_bytes()).collect();
    contents.push(random_bytes(1, 700_000));
    let write_all = |pack: &PackWriter| {
        contents.iter().map(|it| content::write(pack, &it[..], it.len() as u64, |_| true).unwrap()).collect()
    };
    let stored: Vec<ObjectRef> = put_pack(&both, write_all);
    let sound = both.1.0.lock().clone();
    for (round, (key, bytes)) in sound.iter().cycle().take(60).enumerate() {
        let (mut damaged, files) = (bytes.clone(), Arc::new(MemoryFiles(Mutex::new(sound.clone()))));
        let at = if round % 3 == 0 { random.usize(8..64) } else { random.usize(8..bytes.len()) };
        if round % 5 == 0 {
            damaged.truncate(at)
        } else {
            damaged[at] ^= 1 << random.u8(..8)
        }
        files.0.lock().insert(key.clone(), damaged);
        let (store, mut failures) = (Store::new(files), 0);
        for (file, content) in stored.iter().zip(&contents).step_by(if key.starts_with(PACKS) { 100 } else { 5 }) {
            match store.read(file, 0, file.size) {
                Ok(read) => assert!(read == *content, "wrong bytes after damage at {at} of {key}"),
                Err(error) => failures += u32::from(is_damage(&error)),
            }
        }
        assert_eq!(failures > 0, key.starts_with(PACKS), "{failures} reads failed after damage at {at} of {key}");
    }
}

#[test]
fn index_files_stay_few() {
    let both = new_store();
    for round in 0..300u32 {
        put_pack(&both, |pack| {
            (0..40u32).for_each(|number| pack.add(Hash::of(format!("{round} {number}")), b"x").unwrap())
        });
    }
    assert!(both.1.list_records(INDEXES).unwrap().len() <= 6);
    let fresh = Store::new(both.1.clone());
    assert!((0..300).all(|round| fresh.index.find(Hash::of(format!("{round} 7"))).unwrap().len() == 1));
}

#[test]
fn a_block_that_expands_to_another_size_than_it_states_is_refused() {
    let mut open = OpenBlock::default();
    open.add(Hash::of("key"), &[0; 100_000]);
    let stored = open.close().unwrap().as_bytes().to_vec();
    for (stated, is_taken) in [(100_000u32, true), (99_999, false), (10, false), (100_001, false), (u32::MAX, false)] {
        let mut bytes = stored.clone();
        bytes[44..48].copy_from_slice(&stated.to_le_bytes());
        let checksum = crc32fast::hash(&bytes[8..]);
        bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
        assert_eq!(StoredBlock::parse(bytes).unwrap().expand().is_some(), is_taken, "a stated size of {stated}");
    }
}
