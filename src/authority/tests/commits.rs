//! Commits, their plain files, and outside edits.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::{assert_verifies, refusal};
use crate::api::{Cursor, Diff, DiscardDrift, ListDrift, ListEvents, Log, Paged, Repair};
use crate::authority::pages::Page;
use crate::authority::{Authority, Context};
use crate::base::path::RESERVED;
use crate::source::{NO_PROGRESS, ScanOptions};
use crate::test_support::{Put, TestFs, file, path};
use crate::{Code, RepoPath};

type Model = BTreeMap<RepoPath, Put>;

fn plain_files(root: &Path) -> Model {
    let (mut found, mut dirs) = (Model::new(), vec![RepoPath::root()]);
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(root.join(dir.as_str())).unwrap().map(Result::unwrap) {
            let path = dir.join(entry.file_name().to_str().unwrap());
            if entry.path().is_file() {
                found.insert(path, Put::File(fs::read_to_string(entry.path()).unwrap()));
            } else if path.as_str() != RESERVED {
                found.insert(path.clone(), Put::Dir);
                dirs.push(path);
            }
        }
    }
    found
}

fn listed(model: &Model) -> Vec<(String, Put)> {
    model.iter().map(|(path, put)| (path.to_string(), put.clone())).collect()
}

/// Gives the puts that replace one random path of `model`, with all that they imply above and beneath it.
fn random_puts(model: &Model, random: &mut fastrand::Rng) -> Model {
    let mut target = path(["docs", "src"][random.usize(..2)]);
    for _ in 0..random.usize(1..3) {
        target = target.join(["a", "b"][random.usize(..2)]);
    }
    let mut puts: Model = target.ancestors().map(|dir| (dir, Put::Dir)).collect();
    puts.extend(model.keys().filter(|path| path.is_beneath(&target)).map(|path| (path.clone(), Put::Nothing)));
    let put = match random.usize(..5) {
        0 => Put::Nothing,
        1 => Put::Dir,
        _ => file(&random.u32(..).to_string()),
    };
    puts.insert(target, put);
    puts.retain(|path, put| model.get(path).unwrap_or(&Put::Nothing) != put);
    puts
}

#[test]
fn random_commits_keep_the_head_the_plain_files_and_a_scoped_view_in_step() {
    for seed in 0..2 {
        let (test, mut random) = (TestFs::new(&[("docs/a", "1"), ("src/a", "1")]), fastrand::Rng::with_seed(seed));
        let bob = test.agent("bob", "writer", &["docs/**"]);
        let (mut model, mut accepted) = (plain_files(&test.backing_dir()), 1);
        for number in 0..30 {
            let (puts, by_bob) = (random_puts(&model, &mut random), random.bool());
            let step = format!("seed {seed}, step {number}, by bob: {by_bob}, {puts:?}");
            let expected = if puts.is_empty() {
                Some(Code::EmptyCommit)
            } else if by_bob && puts.keys().any(|it| it.is_within(&path("src"))) {
                Some(Code::GrantDenied)
            } else {
                None
            };
            let named: Vec<(&str, Put)> = puts.iter().map(|(path, put)| (path.as_str(), put.clone())).collect();
            let outcome = test.commit(if by_bob { &bob } else { &test.owner }, &named);
            assert_eq!(refusal(outcome), expected, "{step}: the outcome");
            if expected.is_none() {
                model.extend(puts);
                model.retain(|_, put| *put != Put::Nothing);
                accepted += 1;
            }
            assert_eq!(test.contents(&test.owner), listed(&model), "{step}: the head");
            assert_eq!(plain_files(&test.backing_dir()), model, "{step}: the plain files");
            let in_scope: Vec<_> = listed(&model).into_iter().filter(|(path, _)| path.starts_with("docs")).collect();
            assert_eq!(test.contents(&bob), in_scope, "{step}: bob's view");
        }
        let log = Log { fs: test.fs, from: None, path: RepoPath::root(), agent: None, limit: 99 };
        assert_eq!(test.owner.call(log).unwrap().len(), accepted, "seed {seed}: the length of the log");
        assert_verifies(&test, &format!("the history of seed {seed}"));
    }
}

#[test]
fn a_commit_on_an_old_base_lands_only_if_it_may_rebase_and_its_paths_are_untouched() {
    let test = TestFs::new(&[("a", "1"), ("b", "1")]);
    let base = test.head();
    let head = test.commit(&test.owner, &[("a", file("2"))]).unwrap().commit.commit_id;
    let submit = |name, rebase| {
        let draft = crate::client::Draft { rebase, ..test.draft(base, &[(name, file("3"))]) };
        test.owner.submit(draft, NO_PROGRESS)
    };
    assert_eq!(refusal(submit("b", false)), Some(Code::StaleBase), "another path, without a rebase");
    assert_eq!(refusal(submit("a", true)), Some(Code::StaleBase), "the same path, with a rebase");
    let landed = submit("b", true).expect("another path, with a rebase").commit;
    assert_eq!((landed.base_commit_id, landed.parent_commit_id), (base, Some(head)), "the rebased commit's ancestry");
}

#[test]
fn writers_that_race_all_land_and_the_events_have_no_gap() {
    let test = TestFs::new(&[("first", "1")]);
    let writers = ["bob", "carol", "dave"].map(|name| (name, test.agent(name, "writer", &[])));
    std::thread::scope(|scope| {
        for (name, writer) in &writers {
            let test = &test;
            scope.spawn(move || {
                for round in 0..4 {
                    let outcome = test.commit(writer, &[(&format!("{name}-{round}"), file(name))]);
                    assert_eq!(refusal(outcome), None, "commit {round} of {name}");
                }
            });
        }
    });
    assert_eq!(test.contents(&test.owner).len(), 13, "the files in the head");
    let events =
        test.owner.call(ListEvents { fs: test.fs, after: Cursor::Seq(0), limit: 999, validate: true }).unwrap();
    assert!(events.iter().map(|event| event.seq).eq(1..=events.len() as u64), "the events are numbered from 1");
    assert_verifies(&test, "the history after the race");
}

#[test]
fn an_outside_edit_blocks_its_path_until_it_is_adopted_or_discarded_and_is_never_lost() {
    let test = TestFs::new(&[("a", "1"), ("b", "1"), (".gitignore", "build/\n")]);
    let (fs, root, options) = (test.fs, test.backing_dir(), ScanOptions::default);
    fs::write(root.join("a"), "by hand").unwrap();
    fs::create_dir(root.join("build")).unwrap();
    fs::write(root.join("build/out"), "ignored").unwrap();
    let drift = test.owner.call(ListDrift { fs, options: options() }).unwrap();
    assert_eq!(drift.paths.iter().map(|it| it.path.as_str()).collect::<Vec<_>>(), ["a"], "the outside edits");
    assert_eq!(refusal(test.commit(&test.owner, &[("a", file("2"))])), Some(Code::RemoteDrift), "the edited path");
    assert_eq!(refusal(test.commit(&test.owner, &[("b", file("2"))])), None, "another path");

    let discarded = test.owner.call(DiscardDrift { fs, options: options() }).unwrap();
    assert_eq!(fs::read_to_string(root.join("a")).unwrap(), "1", "the path after a discard");
    assert_eq!(fs::read_to_string(&discarded.displaced[0].kept_at).unwrap(), "by hand", "the kept file");

    fs::write(root.join("a"), "again").unwrap();
    test.owner.adopt(fs, "adopted", &options(), NO_PROGRESS).unwrap();
    assert!(test.contents(&test.owner).contains(&("a".to_owned(), file("again"))), "the head after an adoption");
}

#[test]
fn a_damaged_record_stops_commits_until_a_repair_rewrites_it() {
    let test = TestFs::new(&[("a", "1")]);
    fs::write(test.backing_dir().join(".section/agentfs/heads/current.json"), "{").unwrap();
    let commit = || refusal(test.commit(&test.owner, &[("a", file("2"))]));
    assert_eq!(commit(), Some(Code::MalformedSharedMetadata), "a commit before the repair");
    test.owner.call(Repair { fs: test.fs, commit: None }).expect("the repair");
    assert_eq!(commit(), None, "a commit after the repair");
    assert_verifies(&test, "the repaired history");
}

#[test]
fn pages_of_any_size_join_up_to_the_whole_list() {
    let test = TestFs::new(&[("a/1", ""), ("a/2", ""), ("a-", ""), ("b/c/1", ""), ("c", "")]);
    let authority = Authority::open(test.config.clone()).unwrap();
    let cx =
        Context { authority: &authority, caller: test.owner.caller(), home: test.home.dir(), progress: NO_PROGRESS };
    let request = || Diff::new(test.fs, None, test.head(), RepoPath::root());
    let whole = test.owner.call(request()).unwrap();
    for bytes in [1, 200, 500] {
        let (mut request, mut joined, mut pages) = (request(), Vec::new(), 0);
        loop {
            let page = Page::of_bytes(bytes).filled_by(&request, &cx).unwrap();
            request.skip(&page.value);
            joined.extend(page.value);
            pages += 1;
            if !page.is_partial {
                break;
            }
        }
        assert!(pages > 1, "pages of {bytes} bytes cut the list");
        assert_eq!(joined, whole, "pages of {bytes} bytes, joined");
    }
}
