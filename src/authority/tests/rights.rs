//! Grants, rooms and review, as they bear on reads and commits.

use super::{assert_verifies, refusal};
use crate::api::{AskHiddenRules, GetProposal, Intent, SetRoom};
use crate::client::Client;
use crate::policy::review::Finding;
use crate::source::NO_PROGRESS;
use crate::staging::Origin;
use crate::test_support::{Put, TestFs, file, path, strings};
use crate::{Code, Result};

fn read(test: &TestFs, reader: &Client, name: &str) -> Result<Vec<u8>> {
    reader.read(test.fs, &Origin { commit: test.head().unwrap(), path: path(name) }, 1)
}

#[test]
fn a_revocation_refuses_the_next_read_and_a_commit_that_was_staged_before_it() {
    let test = TestFs::new(&[("docs/a", "1"), ("secret", "1")]);
    let bob = test.agent("bob", "writer", &["docs/**"]);
    assert_eq!(refusal(read(&test, &bob, "docs/a")), None, "a read inside the scope");
    for name in ["secret", "absent"] {
        assert_eq!(refusal(read(&test, &bob, name)), Some(Code::GrantDenied), "a read of `{name}`, outside the scope");
    }
    let (head, draft) = (test.head(), test.draft(test.head(), &[("docs/a", file("2"))]));
    test.change_policy(Intent::Revoke { target: "bob".to_owned(), resign: false });
    assert_eq!(refusal(read(&test, &bob, "docs/a")), Some(Code::GrantDenied), "a read after the revocation");
    assert_eq!(refusal(bob.submit(draft, NO_PROGRESS)), Some(Code::GrantDenied), "the staged commit");
    assert_eq!(test.head(), head, "the head after the refusal");
}

#[test]
fn a_room_allows_only_what_all_its_members_may_read_and_closes_on_an_unknown_one() {
    let test = TestFs::new(&[("docs/a", "1"), ("secret", "1")]);
    test.agent("bob", "reader", &["docs/**"]);
    let set_members = |members: &[&str]| {
        test.owner.call(SetRoom { fs: test.fs, name: "chat".to_owned(), members: Some(strings(members)) }).unwrap();
    };
    let mut in_room = test.owner.clone();
    in_room.enter_room(test.fs, Some("chat".to_owned())).unwrap();
    set_members(&["bob"]);
    assert_eq!(refusal(read(&test, &in_room, "docs/a")), None, "a file that both may read");
    assert_eq!(refusal(read(&test, &in_room, "secret")), Some(Code::AudienceDenied), "a file that bob may not read");
    set_members(&["bob", "stranger"]);
    assert_eq!(refusal(read(&test, &in_room, "docs/a")), Some(Code::AudienceClosed), "a read with a stranger present");
}

#[test]
fn a_protected_path_changes_only_by_a_proposal_whose_approval_still_counts() {
    let test = TestFs::new(&[("src/a", "1"), ("notes", "1")]);
    let (bob, carol) = (test.agent("bob", "writer", &[]), test.agent("carol", "reviewer", &[]));
    let outsider = test.agent("dave", "reviewer", &["notes"]);
    let protect = strings(&["src/**"]);
    test.change_policy(Intent::SetRules {
        protect,
        approvals: 1,
        required_checks: Vec::new(),
        allow_stale_checks: false,
    });
    let puts = [("src/a", file("2"))];
    assert_eq!(refusal(test.commit(&bob, &puts)), Some(Code::ReviewRequired), "a direct commit");

    let proposal = bob.propose(test.draft(test.head(), &puts), None).expect("the proposal");
    let id = proposal.proposal_id.to_string();
    let approve = |reviewer: &Client| {
        let seen = reviewer.call(GetProposal { fs: test.fs, proposal: id.clone() })?;
        reviewer.judge(&seen, Finding::Approved { comment: String::new() }, String::new())
    };
    let merge = || refusal(test.owner.merge(test.fs, &id));
    assert_eq!(refusal(approve(&bob)), Some(Code::GrantDenied), "its author's approval");
    assert_eq!(refusal(approve(&outsider)), Some(Code::GrantDenied), "an approval by one who cannot read it");
    assert_eq!(merge(), Some(Code::ReviewRequired), "a merge with no approval");
    approve(&carol).expect("carol's approval");
    test.change_policy(Intent::Revoke { target: "carol".to_owned(), resign: false });
    assert_eq!(merge(), Some(Code::ReviewRequired), "a merge after the reviewer's revocation");

    approve(&test.owner).expect("the owner's approval");
    test.commit(&bob, &[("notes", Put::Nothing)]).expect("a commit to an unprotected path");
    assert_eq!(merge(), None, "a merge onto the moved head");
    assert_eq!(merge(), Some(Code::ProposalClosed), "a second merge");
    let expected = [("src".to_owned(), Put::Dir), ("src/a".to_owned(), file("2"))];
    assert_eq!(test.contents(&bob), expected, "the head after the merge");
    assert_verifies(&test, "the reviewed history");
}

#[test]
fn rule_files_outside_a_scope_still_ignore_paths_inside_it() {
    let test = TestFs::new(&[(".gitignore", "*.log\nbuild/\n"), ("docs/.gitignore", "*.tmp\n")]);
    let bob = test.agent("bob", "writer", &["docs/**"]);
    for (dir, name, expected) in [
        ("docs", "a.log", true),
        ("docs", "a.md", false),
        // Bob can read the file with this rule, so he applies it himself.
        ("docs", "a.tmp", false),
        ("docs/build/deep", "a.md", true),
        ("src", "a.log", false),
    ] {
        let origin = Origin { commit: test.head().unwrap(), path: path(dir) };
        let ignored = bob.call(AskHiddenRules { fs: test.fs, dir: origin, names: vec![(name.to_owned(), false)] });
        assert_eq!(ignored.unwrap(), [expected], "whether hidden rules ignore `{dir}/{name}`");
    }
}
