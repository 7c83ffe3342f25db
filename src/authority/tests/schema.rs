//! Every method is called for real, and what goes each way is held against its schema.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::validator::validate;
use crate::api::{self, MethodSchema};
use crate::authority::governance::owner_grant;
use crate::authority::{Authority, Context, Handler, methods};
use crate::base::hash::Hash;
use crate::base::ids::{CommitId, FsId};
use crate::base::time;
use crate::client::Client;
use crate::policy::review::{Finding, Verdict};
use crate::policy::signing::{Domain, PrivateKey};
use crate::records::Authorship;
use crate::source::NO_PROGRESS;
use crate::staging::Staging;
use crate::test_support::{TestFs, file};

struct Checker<'a> {
    test: &'a TestFs,
    authority: Authority,
    schemas: BTreeMap<&'static str, MethodSchema>,
    checked: BTreeSet<&'static str>,
}

impl Checker<'_> {
    fn context<'a>(&'a self, client: &'a Client) -> Context<'a> {
        Context {
            authority: &self.authority,
            caller: client.caller(),
            home: self.test.home.dir(),
            progress: NO_PROGRESS,
        }
    }

    fn check(&mut self, method: &'static str, request: &Value, reply: impl Serialize) {
        let schema = &self.schemas[method];
        assert_eq!(validate(schema.request.as_value(), request), Ok(()), "the request of `{method}`: {request}");
        let reply = json!(reply);
        assert_eq!(validate(schema.reply.as_value(), &reply), Ok(()), "the reply of `{method}`: {reply}");
        self.checked.insert(method);
    }

    /// Sends JSON as a service would receive it, and gives the result.
    fn call_as(&mut self, client: &Client, method: &'static str, request: Value) -> Value {
        let params = serde_json::value::to_raw_value(&request).unwrap();
        let line = methods::dispatch(method, Some(&params), &self.context(client))
            .unwrap_or_else(|error| panic!("`{method}` refused {request}: {error}"));
        let reply = serde_json::from_slice::<Value>(&line).unwrap()["result"].take();
        self.check(method, &request, &reply);
        reply
    }

    fn call(&mut self, method: &'static str, request: Value) -> Value {
        self.call_as(&self.test.owner, method, request)
    }

    fn change_policy(&mut self, intent: Value) {
        let change = json!({ "fs": self.test.fs, "intent": intent, "issued_at_ms": time::now() });
        let plan: api::Plan = serde_json::from_value(self.call("plan_change", change.clone())).unwrap();
        let key = &self.test.owner.login.key;
        let signatures: Vec<_> = plan.records.iter().map(|record| key.sign(Domain::Policy, record)).collect();
        self.call("apply_change", json!({ "change": change, "signatures": signatures }));
    }

    fn identities(&mut self) {
        let (fs, owner, public_key) = (self.test.fs, &self.test.owner, PrivateKey::generate().public());
        let request = json!({ "name": "erin", "public_key": public_key, "token_hash": Hash::of("token") });
        let erin = self.authority.register(serde_json::from_value(request.clone()).unwrap()).unwrap();
        self.check("register", &request, &erin);
        let credential = self.authority.issue_credential(erin.installation_id, "token").unwrap();
        self.check("issue_credential", &Value::Null, credential);
        self.call("list_agents", Value::Null);

        let bounds = json!({ "scope": ["docs/**"], "may_commit": false });
        let run =
            json!({ "fs": fs, "name": "r", "bounds": bounds, "public_key": public_key, "token_hash": Hash::of("r") });
        let run = self.call("start_run", run);
        self.call("renew_run", json!({ "run": run["installation_id"], "bounds": bounds }));

        let (other, now) = (FsId::random(), time::now());
        let signature = owner.login.key.sign(Domain::Policy, &owner_grant(other, owner.caller(), now));
        let backing = json!({ "Profile": "local" });
        self.call(
            "begin_create",
            json!({ "fs": other, "name": "q", "backing": backing, "created_at_ms": now, "signature": signature }),
        );
        self.call("end_create", json!({ "fs": other }));
    }

    fn governance(&mut self, bob: &Client) {
        let fs = self.test.fs;
        let terms = json!({ "role": "reader", "capabilities": [], "scope": [] });
        self.call("create_team", json!({ "fs": fs, "name": "crew" }));
        self.change_policy(json!({ "Grant": { "grantee": "@crew", "terms": terms } }));
        self.change_policy(json!({ "AddSeat": { "team": "crew", "agent": "erin", "terms": terms } }));
        self.change_policy(json!({ "Delegate": { "agent": "bob", "teams": ["crew"], "operations": ["add"] } }));
        self.call("stop_seat", json!({ "fs": fs, "team": "crew", "agent": "erin", "stopped": true }));
        for (name, member) in [("open", "bob"), ("closed", "nobody")] {
            self.call("set_room", json!({ "fs": fs, "name": name, "members": [member] }));
        }
        self.call("list_rooms", json!({ "fs": fs }));
        self.call("explain", json!({ "fs": fs, "agent": "bob", "capability": "read", "path": "docs/a" }));
        for method in ["list_grants", "list_teams", "get_rules"] {
            self.call(method, json!(fs));
        }
        self.change_policy(json!({ "Revoke": { "target": "erin", "resign": false } }));

        let share = self.call("share_fs", json!({ "fs": fs, "agent": "bob" }));
        self.call_as(bob, "list_offers", Value::Null);
        let accepted = self.call_as(bob, "accept_share", share["share_id"].clone());
        assert_eq!(accepted[1]["fs_id"], json!(fs), "`accept_share` gives an array, with the binding second");
        self.call("unshare_fs", json!({ "fs": fs, "agent": "bob" }));
    }

    fn propose(&mut self, bob: &Client, path: &str) -> api::ProposalView {
        let (submit, _staging) =
            bob.sign(self.test.draft(self.test.head(), &[(path, file("new"))]), Domain::Proposal).unwrap();
        let propose = api::Propose { submit, replaces: None };
        let request = json!(propose);
        let view = propose.run(&self.context(bob)).unwrap();
        self.check("propose", &request, &view);
        view
    }

    fn changes(&mut self, bob: &Client) {
        let (fs, owner) = (self.test.fs, &self.test.owner);
        let (submit, _staging) =
            bob.sign(self.test.draft(self.test.head(), &[("docs/b", file("b"))]), Domain::Commit).unwrap();
        let request = json!(submit);
        let landed = submit.run(&self.context(bob)).unwrap();
        self.check("commit", &request, landed);
        let link = json!({ "path": "link", "old": null, "new": { "symlink": { "target": [97] } } });
        let refused = self.call_as(bob, "check_changes", json!({ "fs": fs, "changes": [link] }));
        assert_eq!(refused[0][1]["code"], "grant_denied", "`check_changes` gives arrays of a path and an error");

        let (kept, dropped) = (self.propose(bob, "docs/c"), self.propose(bob, "docs/d"));
        self.call_as(bob, "withdraw", json!({ "fs": fs, "proposal": dropped.proposal_id }));
        let verdict = Verdict {
            fs_id: fs,
            proposal_id: kept.proposal_id,
            changes_hash: kept.changes_hash.unwrap(),
            by: owner.caller().party(),
            finding: Finding::Approved { comment: "good".to_owned() },
        };
        let signature = owner.login.key.sign(Domain::Verdict, &verdict);
        self.call("judge", json!({ "signed": { "verdict": verdict, "signature": signature } }));
        let named = json!({ "fs": fs, "proposal": kept.proposal_id });
        self.call("get_proposal", named.clone());
        let plan: api::MergePlan = serde_json::from_value(self.call("plan_merge", named)).unwrap();
        let (commit_id, base_commit_id, changes_hash) = (CommitId::random(), plan.base_commit_id, plan.changes_hash);
        let authorship = Authorship { fs_id: fs, commit_id, base_commit_id, summary: &plan.summary, changes_hash };
        let signature = owner.login.key.sign(Domain::Commit, &authorship);
        self.call(
            "merge",
            json!({ "fs": fs, "proposal": kept.proposal_id, "commit": commit_id, "changes_hash": changes_hash, "signature": signature }),
        );
        self.call("list_proposals", json!({ "fs": fs, "all": true, "limit": 9 }));
        let merged = self.call_as(bob, "list_landed", json!({ "fs": fs, "up_to": commit_id }));
        assert_eq!(merged[0][0], json!(commit_id), "`list_landed` gives arrays of a commit and its changes");
    }

    fn reads(&mut self, bob: &Client) {
        let (fs, commit) = (self.test.fs, self.test.head());
        for method in ["get_fs_state", "prepare_attach", "finish_commit"] {
            self.call(method, json!(fs));
        }
        for method in ["list_fs", "list_backing_dirs"] {
            self.call(method, Value::Null);
        }
        self.call("resolve_fs", json!("p"));
        self.call("attached", json!({ "fs": fs, "mount_id": "0".repeat(32), "base": commit }));
        let scope = self.call_as(bob, "get_sight", json!(fs));
        assert_eq!(scope["stamp"].as_array().map(Vec::len), Some(2), "`get_sight` gives its stamp as an array");
        self.call_as(bob, "guard", json!({ "fs": fs, "path": "docs/a", "usage": "Open" }));
        self.call("ask_hidden_rules", json!({ "fs": fs, "commit": commit, "path": "docs", "names": [["x", false]] }));
        self.call("broker_file", json!({ "fs": fs, "commit": commit, "path": "docs/a" }));
        let listed = self.call("list_dirs", json!({ "fs": fs, "commit": commit, "dirs": [""], "more": 9 }));
        assert_eq!(listed[0], json!(["", [["docs", "dir"]]]), "`list_dirs` gives arrays of a path and its entries");
        self.call("lookup", json!({ "fs": fs, "commit": commit, "paths": ["docs/a", "absent"] }));
        self.call("diff", json!({ "fs": fs, "to": commit, "within": "" }));
        self.call("set_tag", json!({ "fs": fs, "name": "v1" }));
        self.call("get_commit", json!({ "fs": fs, "name": "v1" }));
        self.call_as(bob, "log", json!({ "fs": fs, "path": "", "limit": 9 }));
        self.call("list_events", json!({ "fs": fs, "after": 0, "limit": 99, "validate": true }));
        let audit = self.call("list_audit", json!({ "fs": fs }));
        let end = self.call("list_audit", json!({ "fs": fs, "after": audit[1] }));
        assert_eq!(end, json!([[], null]), "`list_audit` gives an array of the lines and a cursor");
    }

    fn maintenance(&mut self) {
        let fs = self.test.fs;
        std::fs::write(self.test.backing_dir().join("docs/a"), "edited outside").unwrap();
        let drift = self.call("list_drift", json!({ "fs": fs }));
        assert_eq!(drift[0][0]["path"], "docs/a", "`list_drift` gives an array, with the edits first");
        self.call("verify", json!({ "fs": fs }));
        let staging = Staging::create(self.test.home.dir(), fs).unwrap();
        self.call("stage_drift", json!({ "fs": fs, "commit": staging.commit, "options": {} }));
        let discarded = self.call("discard_drift", json!({ "fs": fs }));
        assert_eq!(discarded[1][0]["path"], "docs/a", "`discard_drift` gives an array, with the kept files second");
        self.call("repair", json!({ "fs": fs }));
        self.call("collect", json!({ "fs": fs }));
    }

    fn snapshots_and_purges(&mut self) {
        let (fs, owner) = (self.test.fs, &self.test.owner);
        let draft = self.test.draft(self.test.head(), &[("secret", file("secret"))]);
        let (submit, _staging) = owner.sign(draft, Domain::Snapshot).unwrap();
        let take = api::TakeSnapshot { submit, name: "first".to_owned() };
        let request = json!(take);
        let taken = take.run(&self.context(owner)).unwrap();
        self.check("snapshot", &request, &taken);
        self.call("hold_snapshot", json!({ "fs": fs, "name": "second", "snapshot": taken.snapshot_id }));
        self.call("release_snapshot", json!({ "fs": fs, "name": "first" }));
        assert_eq!(self.call("list_snapshots", json!(fs))[0]["name"], "second");
        let chunks = self.call("list_chunks", json!({ "fs": fs, "commit": taken.snapshot_id, "path": "secret" }));
        assert_eq!(chunks[0][1], 6, "`list_chunks` gives arrays of a fingerprint and a size");

        let plan: api::PurgePlan =
            serde_json::from_value(self.call("plan_purge", json!({ "fs": fs, "paths": ["secret"] }))).unwrap();
        let purge = crate::records::Purge { fs_id: fs, paths: plan.files, contents: plan.contents, issued_at_ms: 0 };
        self.call("apply_purge", json!({ "purge": purge, "signature": owner.login.key.sign(Domain::Purge, &purge) }));
    }

    fn lifecycle(&mut self) {
        let (fs, parent) = (self.test.fs, tempfile::tempdir().unwrap());
        let dir = parent.path().join("old");
        std::fs::create_dir(&dir).unwrap();
        let backing = api::Backing::TakeOver(dir);
        let (project, _) = self.test.owner.create("project", backing, None, &Default::default(), NO_PROGRESS).unwrap();
        self.call("move_project", json!({ "fs": project.definition.record.fs_id, "to": parent.path().join("new") }));
        assert_eq!(self.call("plan_remove", json!(fs))["unsaved"][0]["kind"], "displaced");
        self.call("begin_remove", json!({ "fs": fs, "force": true }));
        self.call("end_remove", json!(fs));
    }
}

#[test]
fn real_requests_and_replies_agree_with_their_schemas() {
    let test = TestFs::new(&[("docs/a", "a")]);
    let bob = test.agent("bob", "writer", &["docs/**"]);
    let authority = Authority::open(test.config.clone()).unwrap();
    let mut checker = Checker { test: &test, authority, schemas: api::schemas(), checked: BTreeSet::new() };
    checker.identities();
    checker.governance(&bob);
    checker.changes(&bob);
    checker.reads(&bob);
    checker.maintenance();
    checker.snapshots_and_purges();
    checker.lifecycle();
    let unchecked: Vec<_> = checker.schemas.keys().filter(|method| !checker.checked.contains(*method)).collect();
    assert!(unchecked.is_empty(), "no real call was held against the schemas of {unchecked:?}");
}

#[test]
fn a_schema_refuses_what_its_method_refuses() {
    let (schema, fs) = (&api::schemas()["log"].request, FsId::random());
    for (fault, request) in [
        ("a missing field", json!({ "fs": fs, "path": "" })),
        ("a wrong type", json!({ "fs": fs, "path": "", "limit": "9" })),
        ("a negative count", json!({ "fs": fs, "path": "", "limit": -1 })),
        ("another kind of id", json!({ "fs": CommitId::random(), "path": "", "limit": 9 })),
    ] {
        assert!(validate(schema.as_value(), &request).is_err(), "the schema takes {fault}");
        assert!(serde_json::from_value::<api::Log>(request).is_err(), "the method takes {fault}");
    }
}
