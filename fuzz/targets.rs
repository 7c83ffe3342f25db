//! What is fuzzed: each parser that Section has of its own, and the code that acts on what it parsed. `tests/parsers.rs`
//! runs the same targets briefly. A target may refuse anything, but must not panic, hang or give wrong bytes.

#![allow(clippy::unwrap_used, reason = "a panic is the report")]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use section::RepoPath;
use section::api::working_copy::{AnyRequest, MoveFile, Status, WriteFile};
use section::api::{Backing, METHOD_NAMES};
use section::authority::{Authority, Context, methods};
use section::base::checksums;
use section::base::hash::Hash;
use section::base::ids::{IndexId, PackId};
use section::client::Client;
use section::client::home::Home;
use section::client::mounts::MountRecord;
use section::config::Config;
use section::policy::scope::Scope;
use section::source::{NO_PROGRESS, ScanOptions};
use section::store::block::{OpenBlock, StoredBlock};
use section::store::content::{List, Part};
use section::store::files::{ObjectFile, ObjectFiles};
use section::store::index::table::{BlockRef, Table};
use section::store::object::ObjectRef;
use section::store::pack::{self, Span};
use section::store::tree::{Piece, Slice};
use section::workcopy::WorkingCopy;
use serde_json::json;

pub(crate) type Target = fn(&Subject, &[u8]);

pub(crate) const TARGETS: [(&str, Target); 10] = [
    ("checksums", checked_read),
    ("pack", pack),
    ("block", block),
    ("index", index),
    ("list", list),
    ("tree", tree),
    ("scope", scope),
    ("journal", journal),
    ("socket", socket),
    ("rpc", rpc),
];

const JOURNAL_HEADER: &[u8] = b"SECTJNL1\0\0\0\0\0\0\0\0";

/// A small FS with a working copy, in an empty directory.
pub(crate) struct Subject {
    client: Client,
    authority: Authority,
    record: MountRecord,
    journal: PathBuf,
    /// The records of a journal with some work in it, without their frames.
    work: Vec<u8>,
    pack: Vec<u8>,
    head: String,
}

impl Subject {
    pub(crate) fn new(dir: &Path) -> Self {
        fs::create_dir_all(dir.join("seed/d")).unwrap();
        fs::write(dir.join("seed/d/f"), "committed\n").unwrap();
        let home = Home::at(&dir.join("home")).unwrap();
        let config = Config::load(home.dir(), None).unwrap();
        let client =
            Client::connect(home.clone(), config.clone(), home.log_in(&config, "owner", None).unwrap(), None).unwrap();
        let (backing, options) = (Backing::Profile("local".to_owned()), ScanOptions::default());
        let (made, imported) = client.create("p", backing, Some(&dir.join("seed")), &options, NO_PROGRESS).unwrap();
        let (head, caller) = (imported.landed.unwrap().commit.commit_id, client.caller());
        let record: MountRecord = serde_json::from_value(json!({
            "schema_version": 1, "fs_id": made.definition.record.fs_id, "fs_name": "p", "source_profile_id": made.definition.record.source_profile_id,
            "agent_id": caller.agent, "installation_id": caller.installation, "local_root": "", "attached": false,
        })).unwrap();
        record.save(&home).unwrap();
        let copy = WorkingCopy::open(&home, record.clone(), Some(head)).unwrap();
        copy.perform(WriteFile { path: "a/b/new".parse().unwrap(), content: "local".to_owned() }).unwrap();
        copy.perform(MoveFile { from: "d".parse().unwrap(), to: "a/d".parse().unwrap() }).unwrap();

        let journal = record.state_dir(&home).join("journal");
        let (written, mut work) = (fs::read(&journal).unwrap(), Vec::new());
        let mut frames = &written[JOURNAL_HEADER.len()..];
        while let length @ 1.. = u32::from_le_bytes(frames[..4].try_into().unwrap()) as usize {
            work.extend(&frames[8..8 + length]);
            frames = &frames[8 + length..];
        }
        let stored = fs::read_dir(dir.join("home/sources/p/.section/agentfs/store")).unwrap().next().unwrap();
        let pack = fs::read(stored.unwrap().path()).unwrap();
        Self {
            client,
            authority: Authority::open(config).unwrap(),
            record,
            journal,
            work,
            pack,
            head: head.to_string(),
        }
    }

    /// Valid inputs to start from. `FS` and `HEAD` stand for the ids, which differ each time.
    pub(crate) fn seeds(&self, target: &str) -> Vec<Vec<u8>> {
        let texts = |texts: &[&str]| texts.iter().map(|text| text.as_bytes().to_vec()).collect();
        match target {
            "journal" => vec![self.work.clone()],
            "checksums" | "pack" => vec![self.pack.clone()],
            "block" => vec![seed_block()],
            "index" => vec![seed_index()],
            "list" => vec![List { is_nested: false, parts: vec![Part { hash: Hash::of("a"), size: 3 }; 4] }.encode()],
            "tree" => self.seed_trees(),
            "scope" => texts(&[
                "docs/**\ndocs\ndocs/a",
                "vault:p/{a,b}/[c-d]*/**\na/c/*\na/c/e",
                "**/*.rs\nsrc/*.rs\nsrc/a.rs",
            ]),
            "socket" => texts(&[
                r#"{"write_file":{"path":"a/f","content":"text"}}"#,
                r#"{"edit_file":{"path":"a/b/new","old":"l","new":"","everywhere":true}}"#,
                r#"{"move_file":{"from":"a/b","to":"a/d/b"}}"#,
                r#"{"search":{"pattern":"l+","path":"a","glob":"*","ignore_case":true,"limit":9}}"#,
                r#"{"restore":{"paths":["a","d/f"],"from":"HEAD"}}"#,
                r#"{"read_local":{"ino":18,"offset":2}}"#,
                r#"{"events":{"after":1,"limit":2}}"#,
                r#"{"resolve":{"path":"a","take":"ours"}}"#,
            ]),
            _ => texts(&[
                r#"log {"fs":"FS","path":"d/f","limit":2}"#,
                r#"get_commit {"fs":"FS","name":"head~0"}"#,
                r#"list_dirs {"fs":"FS","commit":"HEAD","dirs":["","d"],"more":9}"#,
                r#"ask_hidden_rules {"fs":"FS","commit":"HEAD","path":"d","names":[["x",true]]}"#,
                r#"check_changes {"fs":"FS","changes":[{"path":"d","old":"dir","new":{"symlink":{"target":[97]}}}]}"#,
                r#"plan_change {"fs":"FS","issued_at_ms":1,"intent":{"Grant":{"grantee":"@t","terms":{"capabilities":["read"],"scope":["a/*"]}}}}"#,
                r#"apply_change {"signatures":[],"change":{"fs":"FS","issued_at_ms":-1,"intent":{"Revoke":{"target":"grt_","resign":true}}}}"#,
                r#"list_events {"fs":"FS","after":0,"limit":9,"validate":true}"#,
                r#"get_proposal {"fs":"FS","proposal":"prp_0"}"#,
                r#"explain {"fs":"FS","agent":"owner","capability":"read","path":"d"}"#,
            ]),
        }
    }

    fn with_ids(&self, input: &[u8]) -> String {
        String::from_utf8_lossy(input).replace("FS", &self.record.fs_id.to_string()).replace("HEAD", &self.head)
    }

    fn seed_trees(&self) -> Vec<Vec<u8>> {
        let (_, last) = scan(&self.pack).objects.pop().unwrap();
        let trees = stored_block(&self.pack, last).expand().unwrap();
        let slice =
            |first: &str| Slice { first: first.to_owned(), tree: ObjectRef::new(Hash::of(first), 9), children: 2 };
        let branch = Piece::Branch { level: 1, slices: Arc::new(vec![slice("a"), slice("b")]) };
        // This is a directory of version 1 that holds a symlink.
        let earlier = vec![1, 1, b'a', 2, 1, b'b', 7];
        trees.objects().map(|(_, bytes)| bytes.to_vec()).chain([branch.encode().unwrap(), earlier]).collect()
    }

    /// The frame gets a true checksum, or no input would reach the records.
    fn open(&self, records: &[u8]) -> Option<WorkingCopy> {
        let frame = [(records.len() as u32).to_le_bytes(), crc32fast::hash(records).to_le_bytes()];
        fs::write(&self.journal, [JOURNAL_HEADER, frame.as_flattened(), records].concat()).unwrap();
        WorkingCopy::open(&self.client.home, self.record.clone(), None).ok()
    }
}

/// The first bytes choose a range and a byte to damage. What is read is then right, or refused.
fn checked_read(_: &Subject, input: &[u8]) {
    let Some((knobs, content)) = input.split_first_chunk::<12>() else { return };
    let [offset, len, damage, copies] =
        std::array::from_fn(|at| knobs[3 * at..][..3].iter().fold(0, |sum, byte| sum * 64 + u64::from(*byte)));
    let content = content.repeat(copies as usize % (200_000 / (content.len() + 1) + 1));
    let mut stored: Vec<u8> = content.iter().copied().chain(checksums::of(&content)).collect();
    let is_damaged = stored.get_mut(damage as usize).map(|byte| *byte ^= 1).is_some();
    let fetch = |at, len| Ok(stored.iter().skip(at as usize).take(len).copied().collect());
    match checksums::read(fetch, content.len() as u64, offset, len).unwrap() {
        Some(read) => assert!(read.iter().eq(content.iter().skip(offset as usize).take(len as usize))),
        None => assert!(is_damaged),
    }
}

fn scan(pack: &[u8]) -> pack::Contents {
    pack::scan(pack.len() as u64, |offset, len| Ok(pack[offset as usize..][..len].to_vec())).unwrap()
}

fn stored_block(pack: &[u8], span: Span) -> StoredBlock {
    StoredBlock::parse(pack[span.offset as usize..][..span.len as usize].to_vec()).unwrap()
}

/// Whatever a scan lists is there.
fn pack(_: &Subject, input: &[u8]) {
    for (key, span) in scan(input).objects {
        assert!(stored_block(input, span).keys().any(|other| other == key));
    }
}

fn seed_block() -> Vec<u8> {
    let mut open = OpenBlock::default();
    open.add(Hash::of("a"), &b"text ".repeat(50));
    open.add(Hash::of("b"), b"more");
    open.close().unwrap().as_bytes()[8..].to_vec()
}

/// The block gets a true length and checksum, or no input would reach zstd.
fn block(_: &Subject, input: &[u8]) {
    let prefix = [(input.len() as u32).to_le_bytes(), crc32fast::hash(input).to_le_bytes()];
    let Some(stored) = StoredBlock::parse([prefix.as_flattened(), input].concat()) else { return };
    if let Some(block) = stored.expand() {
        assert!(stored.keys().eq(block.objects().map(|(key, _)| key)));
    }
}

struct OneFile(Vec<u8>);

impl ObjectFiles for OneFile {
    fn read_range(&self, _: ObjectFile, offset: u64, len: usize) -> section::Result<Vec<u8>> {
        Ok(self.0[offset as usize..][..len].to_vec())
    }

    fn record_size(&self, _: &str) -> section::Result<Option<u64>> {
        Ok(Some(self.0.len() as u64))
    }

    fn list_records(&self, _: &str) -> section::Result<Vec<String>> {
        Ok(Vec::new())
    }
}

fn seed_index() -> Vec<u8> {
    let pack = PackId([1; 16]);
    let entry = |number: u8| (Hash::of([number]), BlockRef { pack, span: Span { offset: number.into(), len: 9 } });
    Table::new(vec![pack], (0..3).map(entry).collect()).encode().unwrap()
}

/// The input is tried as it is, and with true checksums where a table of the seed's shape has them.
fn index(_: &Subject, input: &[u8]) {
    const HEADER_BYTES: usize = 40;
    let mut mended = input.to_vec();
    if input.len() > HEADER_BYTES + 8 {
        for part in <[_; 2]>::from(mended.split_at_mut(HEADER_BYTES + 4)) {
            let (body, checksum) = part.split_last_chunk_mut().unwrap();
            *checksum = crc32fast::hash(body).to_le_bytes();
        }
    }
    for bytes in [input.to_vec(), mended] {
        let files: Arc<dyn ObjectFiles> = Arc::new(OneFile(bytes));
        let Ok(table) = Table::open(&files, IndexId([0; 16])) else { continue };
        for entry in table.all().unwrap_or_default() {
            assert!(table.packs.contains(&entry.1.pack));
            assert!(table.find(entry.0).unwrap().iter().all(|(key, _)| *key == entry.0));
        }
    }
}

fn list(_: &Subject, input: &[u8]) {
    let sizes = input.get(1..).unwrap_or_default().chunks(40).filter_map(|part| part.last_chunk());
    let size = sizes.fold(0, |sum: u64, size| sum.wrapping_add(u64::from_le_bytes(*size)));
    if let Some(list) = List::decode(input, size) {
        assert_eq!(list.encode(), input);
        assert_eq!(list.parts.iter().map(|part| part.size).sum::<u64>(), size);
    }
}

fn tree(_: &Subject, input: &[u8]) {
    let Some(piece) = Piece::decode(input) else { return };
    assert_eq!(Piece::decode(&piece.encode().unwrap()).unwrap(), piece);
    if let Piece::Leaf(tree) = piece {
        assert!(tree.0.iter().all(|it| it.name.parse::<RepoPath>().is_ok_and(|path| path.segments().count() == 1)));
    }
}

/// Two scopes and a path. The shortcuts that the resolver takes must agree with plain matching.
fn scope(_: &Subject, input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let [outer, inner, path] = text.split('\n').collect::<Vec<_>>()[..] else { return };
    let (Ok(outer), Ok(inner), Ok(path)) =
        (Scope::parse(outer, &["p"]), Scope::parse(inner, &["p"]), path.parse::<RepoPath>())
    else {
        return;
    };
    if path.is_root() {
        return;
    }
    assert!(!(outer.includes(&inner) && inner.matches(&path)) || outer.matches(&path));
    for dir in path.ancestors() {
        assert!(!outer.covers(&dir) || outer.matches(&path));
        assert!(!outer.matches(&path) || outer.may_lie_beneath(&dir));
    }
}

fn journal(subject: &Subject, input: &[u8]) {
    let _ = subject.open(input).map(|copy| copy.perform(Status));
}

fn socket(subject: &Subject, input: &[u8]) {
    if let Ok(request) = serde_json::from_str::<AnyRequest>(&subject.with_ids(input)) {
        let copy = subject.open(&subject.work).unwrap();
        copy.answer(request, None).unwrap();
        drop(copy);
        WorkingCopy::open(&subject.client.home, subject.record.clone(), None).unwrap();
    }
}

fn rpc(subject: &Subject, input: &[u8]) {
    let text = subject.with_ids(input);
    // A creation or a move could name any directory of this machine.
    if let Some((method, params)) = text
        .split_once(' ')
        .filter(|(method, _)| METHOD_NAMES.contains(method) && !matches!(*method, "begin_create" | "move_project"))
    {
        let cx = Context {
            authority: &subject.authority,
            caller: subject.client.caller(),
            home: subject.client.home.dir(),
            progress: NO_PROGRESS,
        };
        let _ = methods::dispatch(method, serde_json::from_str(params).ok(), &cx);
    }
}
