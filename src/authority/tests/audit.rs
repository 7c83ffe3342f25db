//! An audit finds the commits that the authority would have refused, and passes those that it accepts.

use super::{assert_verifies, refusal};
use crate::Code;
use crate::api::{GetCommit, Terms};
use crate::authority::{Authority, mirror};
use crate::policy::record::{Body, Generation};
use crate::policy::scope::Scope;
use crate::policy::signing::Domain;
use crate::records::{PolicyRecord, key};
use crate::source::{Durability, NO_PROGRESS};
use crate::test_support::{Put, TestFs, file, strings};
use crate::verify::{ProblemKind, verify_directory};

/// Gives bob one capability, in a grant of its own.
fn grant(test: &TestFs, capability: &str, scope: &str) -> Generation {
    let terms = Terms { capabilities: strings(&[capability]), scope: strings(&[scope]), ..Terms::default() };
    test.grant("bob", Some(capability), terms).records.last().unwrap().generation
}

/// Signs and seals a narrower grant in place of a recorded one. The history is then what an authority that checked too
/// little would have left.
fn narrow_on_record(test: &TestFs, generation: Generation, scope: &str) {
    let authority = Authority::open(test.config.clone()).unwrap();
    let (fs, key) = (authority.control.read(|tx| authority.open_fs(tx, test.fs)).unwrap(), key::policy(generation));
    let mut stored: PolicyRecord =
        serde_json::from_slice(&fs.source.storage.read_record(&key).unwrap().unwrap()).unwrap();
    let Body::Grant(grant) = &mut stored.record.body else { panic!("{key} is no grant") };
    grant.scope = vec![Scope::parse(scope, &[]).unwrap()];
    stored.signature = test.owner.login.key.sign(Domain::Policy, &stored.record);
    mirror::write(&fs, &key, &stored, Durability::Lazy).unwrap();
}

#[test]
fn an_audit_finds_each_commit_that_the_authority_refuses() {
    for (case, capability, scope, name, put) in [
        ("a file that its author could not read", "read", "docs/**", "src/a", file("2")),
        ("a directory made outside the scope", "commit", "docs/**", "src/new", Put::Dir),
        ("a directory removed outside the scope", "commit", "docs/**", "empty", Put::Nothing),
        ("a file in place of a directory whose inside is out of scope", "commit", "*", "empty", file("2")),
    ] {
        let test = TestFs::new(&[("docs/a", "1"), ("src/a", "1"), ("empty/", "")]);
        let (bob, puts) = (test.log_in("bob"), [(name, put)]);
        grant(&test, if capability == "read" { "commit" } else { "read" }, "**");
        grant(&test, capability, scope);
        assert_eq!(refusal(test.commit(&bob, &puts)), Some(Code::GrantDenied), "{case}: the authority's answer");

        let wide = grant(&test, capability, "**");
        assert_eq!(refusal(test.commit(&bob, &puts)), None, "{case}: the answer under a wide grant");
        assert_verifies(&test, case);
        narrow_on_record(&test, wide, scope);
        let problems = verify_directory(&test.backing_dir()).unwrap().problems;
        let found: Vec<_> = problems.into_iter().map(|problem| (problem.kind, problem.message)).collect();
        let message = format!("changes `{name}`, on which {} had no `{capability}`", bob.caller().agent);
        assert_eq!(found, [(ProblemKind::Rights, message)], "{case}: the audit's findings");
    }
}

#[test]
fn an_audit_passes_directories_that_came_or_went_for_the_sake_of_a_change_beneath_them() {
    let test = TestFs::new(&[("a/x.md", "1"), ("b/inner/", "")]);
    let bob = test.agent("bob", "writer", &["a/*.md", "b/inner", "c/d/*.md"]);
    let made = test.commit(&bob, &[("c", Put::Dir), ("c/d", Put::Dir), ("c/d/x.md", file("1"))]);
    assert_eq!(refusal(made), None, "making the directories that lead to a file in scope");
    assert_verifies(&test, "directories made for a file");

    // The owner gets to the inner path first, so the commit's tree shows the removal of the directory alone.
    for (dir, inner) in [("a", "a/x.md"), ("b", "b/inner")] {
        let draft = test.draft(test.head(), &[(dir, Put::Nothing), (inner, Put::Nothing)]);
        test.commit(&test.owner, &[(inner, Put::Nothing)]).unwrap();
        let landed = bob.submit(draft, NO_PROGRESS).unwrap_or_else(|error| panic!("removing `{dir}`: {error}"));
        let seen = test.owner.call(GetCommit { fs: test.fs, name: landed.commit.commit_id.to_string() }).unwrap();
        assert_eq!(seen.path_count, Some(1), "the paths that the removal of `{dir}` changed");
        assert_verifies(&test, &format!("`{dir}` removed for the sake of `{inner}`"));
    }
}
