//! The resolver and the floor, by example and by seeded property.

use std::sync::Arc;

use fastrand::Rng;
use strum::IntoEnumIterator;

use super::action::Action;
use super::capability::Capability::{self, *};
use super::capability::{Operation, Role, VOCABULARY, check_team_word};
use super::floor::{Closed, Floor, Member};
use super::record::{Body, Delegation, Generation, Grant, Record, SignedRecord, Subject};
use super::region::{Region, Target};
use super::resolve::{Facts, Unreadable};
use super::rights::Rule;
use super::scope::Scope;
use super::signing::{Domain, PrivateKey};
use crate::RepoPath;
use crate::base::ids::{AgentId, FsId, GrantId, InstallationId, TeamId};

const NOW: i64 = 1000;
const OWNER: AgentId = AgentId([0; 16]);
const A: AgentId = AgentId([1; 16]);
const B: AgentId = AgentId([2; 16]);
const C: AgentId = AgentId([3; 16]);
const TEAM: TeamId = TeamId([1; 16]);
const GLOBS: [&str; 9] = ["**", "a", "a/**", "a/b/**", "a/*", "*/b/**", "**/*.md", "c/**", "a/b/x.md"];
const PATHS: [&str; 9] = ["a", "a/x", "a/x.md", "a/b", "a/b/x.md", "a/b/y/z", "c/b/x", "c/x.md", "x.md"];

fn scope(glob: &str) -> Scope {
    Scope::parse(glob, &[]).unwrap()
}

fn path(text: &str) -> RepoPath {
    text.parse().unwrap()
}

fn facts() -> Facts {
    Facts { owner: OWNER, records: Vec::new(), unreadable: Vec::new(), missing: 0, stopped: Vec::new() }
}

fn terms(record: &mut Record) -> &mut Grant {
    let Body::Grant(grant) = &mut record.body else { panic!("not a grant") };
    grant
}

impl Facts {
    fn add(&mut self, subject: Subject, body: Body) -> &mut Record {
        let generation = self.records.len() as Generation + 1;
        let (name, fs_id, installation_id) = (format!("r{generation}"), FsId([0; 16]), InstallationId([0; 16]));
        let (principal, actor, via, delegation) = (OWNER, OWNER, None, None);
        let record = Record {
            name,
            vocabulary: VOCABULARY,
            fs_id,
            generation,
            issued_at_ms: 10,
            subject,
            principal,
            actor,
            installation_id,
            via,
            delegation,
            body,
        };
        self.records.push(Arc::new(record));
        self.edit(generation)
    }

    fn edit(&mut self, generation: Generation) -> &mut Record {
        Arc::make_mut(&mut self.records[generation as usize - 1])
    }

    fn grant_to(&mut self, subject: Subject, capabilities: &[Capability], globs: &[&str]) -> &mut Record {
        let (line, scope) = (self.records.len() as Generation + 1, globs.iter().copied().map(scope).collect());
        let team = if let Subject::Seat(agent) = subject { self.team_of(agent) } else { None };
        let capabilities = capabilities.iter().copied().collect();
        self.add(
            subject,
            Body::Grant(Grant {
                grant_id: GrantId([0; 16]),
                role: Role::Custom,
                capabilities,
                scope,
                expires_at_ms: None,
                team,
                line,
            }),
        )
    }

    fn grant(&mut self, agent: AgentId, capabilities: &[Capability], glob: &str) -> &mut Record {
        self.grant_to(Subject::Seat(agent), capabilities, &[glob])
    }

    fn grant_by(
        &mut self,
        (manager, line): (AgentId, Generation),
        agent: AgentId,
        capabilities: &[Capability],
    ) -> &mut Record {
        let record = self.grant(agent, capabilities, "**");
        (record.principal, record.actor, record.via) = (manager, manager, Some(line));
        record
    }

    fn revoke(&mut self, generation: Generation) {
        let subject = self.edit(generation).subject;
        self.add(subject, Body::Revocation { grant: format!("r{generation}"), grant_generation: generation });
    }

    fn seat(&mut self, agent: AgentId, team: Option<TeamId>) {
        self.add(Subject::Seat(agent), Body::Seat { team });
    }

    fn lose(&mut self, subject: Subject, generation: Generation, confers: bool) {
        self.unreadable.push(Unreadable { subject, name: format!("r{generation}"), generation, confers });
    }

    /// The rule that refuses, or `None`.
    fn refusal(&self, agent: AgentId, capability: Capability, at: &str) -> Option<Rule> {
        self.rights(agent, NOW).decide(capability, Target::Path(&path(at))).err()
    }

    fn floor(&self, members: &[AgentId]) -> Result<Floor, Closed> {
        Floor::of(
            members
                .iter()
                .map(|agent| Member { name: agent.to_string(), rights: Some(self.rights(*agent, NOW)) })
                .collect(),
        )
    }
}

#[test]
fn absent_is_deny_and_a_roles_name_decides_nothing() {
    let mut facts = facts();
    assert_eq!((facts.refusal(A, Read, "x"), facts.refusal(OWNER, Gate, "x")), (Some(Rule::NoGrant), None));
    terms(facts.grant(A, &[Read], "a")).role = Role::Owner;
    assert_eq!(
        [Read, Commit, Manage].map(|it| facts.refusal(A, it, "a/x")),
        [None, Some(Rule::NoGrant), Some(Rule::NoGrant)]
    );
    assert_eq!(facts.refusal(A, Read, "b"), Some(Rule::OutsideScope));
    let (rights, owners) = (facts.rights(A, NOW), facts.rights(OWNER, NOW));
    assert_eq!((rights.role(), rights.capabilities()), (Some(Role::Owner), [Read].into()));
    assert_eq!((owners.capabilities(), owners.region(Gate)), ([Read, Commit, Manage].into(), Region::everything()));
}

#[test]
fn the_map_and_the_vocabulary_are_closed() {
    assert_eq!(
        Action::iter().map(Action::needs).collect::<Vec<_>>(),
        [Read, Commit, Write, Review, Gate, Merge, Deploy, ActAs, UseBroker, Manage]
    );
    assert!(
        Capability::iter().all(|word| Capability::parse(&word.to_string().to_uppercase()).is_ok_and(|it| it == word))
    );
    assert!(
        Capability::parse("create").is_err() && Role::parse("custom").is_err() && Operation::parse("grant").is_err()
    );
    assert_eq!(Capability::parse("x").unwrap_err().next_step().matches(", ").count(), 9);
    assert_eq!(Role::parse("reviewer").unwrap().capabilities(), [Read, Review, Merge].into());
    assert!(check_team_word("read").is_ok() && check_team_word(" Agree").is_err());
    assert!(Write.is_in(&[Commit].into()) && !Commit.is_in(&[Write].into()) && !Write.is_in(&[Read].into()));
    assert!(Rule::iter().all(|rule| rule.explanation().contains(' ')));
}

#[test]
fn a_signature_holds_for_one_record_fs_signer_and_domain() {
    let (key, record) = (PrivateKey::generate(), facts().grant(A, &[Read], "**").clone());
    let sign = |record: &Record, domain| SignedRecord { record: record.clone(), signature: key.sign(domain, record) };
    let (signed, fs) = (sign(&record, Domain::Policy), record.fs_id);
    assert!(signed.is_valid(fs, OWNER, &key.public()));
    assert!(!signed.is_valid(FsId([9; 16]), OWNER, &key.public()) && !signed.is_valid(fs, A, &key.public()));
    assert!(!signed.is_valid(fs, OWNER, &PrivateKey::generate().public()));
    let renamed = SignedRecord { record: Record { name: "other".to_owned(), ..record.clone() }, ..signed };
    for invalid in
        [renamed, sign(&record, Domain::Commit), sign(&Record { vocabulary: 2, ..record.clone() }, Domain::Policy)]
    {
        assert!(!invalid.is_valid(fs, OWNER, &key.public()));
    }
    assert_eq!([record.subject, Subject::Team(TEAM)].map(|it| it.to_string()), [A.to_string(), TEAM.to_string()]);
}

#[test]
fn a_grant_ends_at_its_expiry_or_by_a_revocation_of_its_name_and_generation() {
    let mut facts = facts();
    terms(facts.grant(A, &[Read], "**")).expires_at_ms = Some(NOW + 1);
    terms(facts.grant(B, &[Read], "**")).expires_at_ms = Some(NOW);
    assert_eq!((facts.refusal(A, Read, "x"), facts.refusal(B, Read, "x")), (None, Some(Rule::Expired)));
    assert_eq!((facts.next_expiry(NOW), facts.next_expiry(NOW + 1)), (Some(NOW + 1), None));
    for (grant, grant_generation) in [("r1".to_owned(), 2), ("r2".to_owned(), 1)] {
        facts.add(Subject::Seat(A), Body::Revocation { grant, grant_generation });
    }
    assert_eq!(facts.refusal(A, Read, "x"), None);
    facts.revoke(1);
    facts.grant(A, &[Gate], "**");
    assert_eq!(facts.refusal(A, Read, "x"), Some(Rule::Revoked));
    facts.grant(A, &[Deploy], "**").name = "r1".to_owned();
    assert_eq!((facts.refusal(A, Read, "x"), facts.refusal(A, Deploy, "x")), (Some(Rule::NoGrant), None));
}

#[test]
fn a_record_that_is_missing_or_unreadable_voids_what_it_could_have_ended() {
    let mut whole = facts();
    whole.grant(A, &[Read], "**");
    whole.grant(B, &[Read], "**").generation = 3;
    let outcome =
        |facts: &Facts| [A, B, OWNER].map(|agent| (facts.refusal(agent, Read, "x"), facts.rights(agent, NOW).partial));
    let fine = (None, false);
    assert_eq!(outcome(&whole), [fine; 3]);
    assert_eq!(outcome(&Facts { missing: 2, ..whole.clone() }), [(Some(Rule::MissingGeneration), true), fine, fine]);

    let mut facts = whole.clone();
    [A, B].into_iter().for_each(|agent| facts.lose(Subject::Seat(agent), 2, false));
    assert_eq!(outcome(&facts), [(Some(Rule::InvalidRecord), true), fine, fine]);

    let mut facts = whole.clone();
    facts.lose(Subject::Seat(B), 4, false);
    [A, OWNER].into_iter().for_each(|agent| facts.lose(Subject::Seat(agent), 2, true));
    assert_eq!(outcome(&facts), [(None, true), (Some(Rule::InvalidRecord), true), fine]);
    assert_eq!(facts.refusal(A, Commit, "x"), Some(Rule::InvalidRecord));
    facts.add(Subject::Seat(A), Body::Revocation { grant: "r2".to_owned(), grant_generation: 2 });
    assert_eq!(outcome(&facts)[0], fine);

    whole.seat(C, Some(TEAM));
    whole.lose(Subject::Team(TEAM), 9, true);
    assert!(whole.rights(C, NOW).partial && !whole.rights(A, NOW).partial);
}

#[test]
fn only_a_later_generation_ends_a_grant_and_only_a_grant_is_held() {
    let mut facts = facts();
    facts.seat(A, None);
    facts.grant(A, &[Read], "**").generation = 1;
    facts.lose(Subject::Seat(A), 1, false);
    facts.missing = 1;
    assert_eq!((facts.refusal(A, Read, "x"), facts.held_by(Subject::Seat(A), NOW).len()), (None, 1));
}

#[test]
fn a_seat_is_bounded_by_its_own_teams_envelope() {
    let mut facts = facts();
    facts.grant(A, &[Merge], "**");
    facts.seat(A, Some(TEAM));
    facts.grant(A, &[Read, Commit, Manage], "a/**");
    assert_eq!(facts.refusal(A, Read, "a/b/x"), Some(Rule::OutsideEnvelope));
    facts.grant_to(Subject::Team(TEAM), &[Read, Gate, Merge, Manage], &["a/b/**", "c/**"]);
    facts.grant_to(Subject::Team(TeamId([2; 16])), &[Commit], &["**"]);
    let refusals = [
        (Read, "a/b/x"),
        (Read, "a/x"),
        (Read, "c/x"),
        (Commit, "a/b/x"),
        (Manage, "a/b/x"),
        (Gate, "a/b/x"),
        (Merge, "a/b/x"),
    ];
    let expected = [
        Rule::OutsideScope,
        Rule::OutsideScope,
        Rule::OutsideEnvelope,
        Rule::OutsideEnvelope,
        Rule::NoGrant,
        Rule::OtherTeam,
    ]
    .map(Some);
    let found = refusals.map(|(capability, at)| facts.refusal(A, capability, at));
    assert_eq!((found[0], &found[1..]), (None, &expected[..]));

    facts.grant(B, &[Read], "**");
    facts.stopped = vec![A];
    assert_eq!((facts.refusal(A, Read, "a/b/x"), facts.refusal(B, Read, "x")), (Some(Rule::Stopped), None));
    assert!(!facts.rights(A, NOW).region(Read).allows(Target::Anywhere));
    facts.stopped.clear();
    facts.seat(A, None);
    assert_eq!(facts.refusal(A, Merge, "x"), Some(Rule::OtherTeam));
    terms(facts.grant(A, &[Deploy], "**")).team = Some(TEAM);
    assert_eq!(facts.refusal(A, Deploy, "x"), Some(Rule::OtherTeam));
}

#[test]
fn a_managers_grant_rests_on_an_unbroken_line_back_to_the_owner() {
    let mut facts = facts();
    facts.grant(A, &[Manage], "a/**");
    facts.grant_by((A, 1), B, &[Manage]);
    facts.grant_by((B, 2), C, &[Read]);
    assert_eq!((facts.refusal(C, Read, "a/x"), facts.refusal(C, Read, "x")), (None, Some(Rule::OutsideScope)));

    let mut lacking = facts.clone();
    terms(lacking.edit(1)).capabilities = [Read].into();
    let mut seated = facts.clone();
    seated.seat(A, Some(TEAM));
    terms(seated.grant(A, &[Manage], "**")).line = 1;
    facts.revoke(1);
    facts.grant(A, &[Manage], "**");
    terms(facts.grant_by((B, 2), A, &[Manage])).line = 1;
    for lapsed in [lacking, seated, facts] {
        assert_eq!(lapsed.refusal(C, Read, "a/x"), Some(Rule::GrantorLapsed));
    }
}

#[test]
fn a_delegate_signs_only_what_its_delegation_covers() {
    let mut sound = facts();
    let delegation = Delegation { teams: [TEAM].into(), operations: [Operation::Add].into(), expires_at_ms: Some(11) };
    sound.add(Subject::Seat(A), Body::Delegation(delegation.clone()));
    sound.grant_to(Subject::Team(TEAM), &[Read], &["**"]);
    sound.seat(B, Some(TEAM));
    let seat = sound.grant(B, &[Read], "**");
    (seat.actor, seat.delegation) = (A, Some(1));
    sound.revoke(1);
    assert_eq!(sound.refusal(B, Read, "x"), None);

    let flaws: [&dyn Fn(&mut Facts); 10] = [
        &|facts| facts.edit(4).generation = 5,
        &|facts| facts.edit(4).delegation = None,
        &|facts| facts.edit(4).actor = C,
        &|facts| facts.edit(4).issued_at_ms = 11,
        &|facts| facts.edit(4).generation = 6,
        &|facts| facts.edit(1).delegation = Some(1),
        &|facts| facts.edit(1).actor = C,
        &|facts| facts.edit(1).via = Some(7),
        &|facts| facts.edit(1).body = Body::Delegation(Delegation { teams: [].into(), ..delegation.clone() }),
        &|facts| {
            facts.edit(1).body =
                Body::Delegation(Delegation { operations: [Operation::Stop].into(), ..delegation.clone() })
        },
    ];
    for (index, flaw) in flaws.iter().enumerate() {
        let mut facts = sound.clone();
        flaw(&mut facts);
        assert_eq!(facts.refusal(B, Read, "x"), Some(Rule::InvalidRecord), "flaw {index}");
    }
}

#[test]
fn scopes_match_as_documented() {
    let matched = |glob| PATHS.into_iter().filter(|at| scope(glob).matches(&path(at))).collect::<Vec<_>>().join(" ");
    assert_eq!(matched("a/b"), "a/b a/b/x.md a/b/y/z");
    assert_eq!(matched("./a/b/"), "a/b/x.md a/b/y/z");
    assert_eq!(matched("a/*"), "a/x a/x.md a/b");
    assert_eq!(matched("**/*.md"), "a/x.md a/b/x.md c/x.md x.md");
    assert_eq!(matched("{a,c}/b/**"), "a/b/x.md a/b/y/z c/b/x");
    assert_eq!(
        [scope("."), scope("./"), Scope::parse("vault:p/**", &["p"]).unwrap()],
        [(); 3].map(|()| Scope::everything())
    );
    assert!(["", "/a", "a/../b", "!a", "a[", "vault:q/**"].iter().all(|bad| Scope::parse(bad, &["p"]).is_err()));
    assert_eq!((scope("a/*").to_string(), String::from(scope("a/"))), ("a/*".to_owned(), "a/**".to_owned()));

    let covered = |glob| ["", "a", "a/b", "a/b/y"].map(|dir| scope(glob).covers(&path(dir)));
    assert_eq!(
        [covered("a/**"), covered("*/b/**"), covered("a/*"), covered("*/**")],
        [[false, true, true, true], [false, false, true, true], [false; 4], [false, true, true, true]]
    );
    assert_eq!(
        ["", "a", "a/b/y", "a/c"].map(|dir| Region::of(&[scope("a/b/*")]).may_reach(&path(dir))),
        [true, true, true, false]
    );
    assert_eq!(
        ["a", "a/b", "a/b/c"].map(|dir| Region::of(&[scope("a/b/**")]).allows_dir(&path(dir))),
        [false, true, true]
    );
    assert!(Region::of(&[scope("a/*")]).allows_dir(&path("a/b")));
    let includes = |outer, inner| Region::of(&[scope(outer)]).allows(Target::Scope(&scope(inner)));
    assert!(
        includes("a/**", "a/*")
            && includes("a", "a/**")
            && includes("a/*", "a/*")
            && includes("a/**", "a/b")
            && !includes("a/**", "a")
    );
}

#[test]
fn inclusion_is_never_claimed_wrongly() {
    for (outer, inner) in GLOBS.iter().flat_map(|outer| GLOBS.map(|inner| (scope(outer), scope(inner)))) {
        let escapes = PATHS.map(path).iter().any(|at| inner.matches(at) && !outer.matches(at));
        assert!(!(outer.includes(&inner) && escapes), "{outer} does not include {inner}");
    }
}

#[test]
fn regions_stay_small_and_an_empty_one_allows_nothing() {
    let of = |glob| Region::of(&[scope(glob)]);
    let both = of("a/**").intersect(of("a/b/**"));
    assert_eq!(of("a").intersect(of("a")).intersect(of("**")), of("**").intersect(of("a")));
    assert_eq!(both.clone().intersect(of("a/**")), both);
    assert_eq!(both.clone().intersect(of("c")), Region::Intersection(["a/**", "a/b/**", "c"].map(of).into()));
    assert_eq!(Region::union([both.clone(), of("a/**")]).scopes().len(), 2);
    assert!(both.allows(Target::Anywhere) && of("**/*.md").intersect(of("c/**")).allows(Target::Anywhere));
    for empty in [Region::union([]), Region::Intersection(Vec::new()), of("a/**").intersect(of("c/**"))] {
        assert!(!empty.allows(Target::Anywhere) && !empty.allows(Target::Path(&path("a/x"))));
    }
}

#[test]
fn what_every_part_holds_whole_is_tried_first() {
    let both = Region::of(&[scope("a/**"), scope("c/**")]).intersect(Region::of(&[scope("a/b/**"), scope("x.md")]));
    assert_eq!(both.whole_scopes(), [scope("a/b/**")]);
    assert_eq!(both.clone().with_shortcuts(), Region::union([Region::Scope(scope("a/b/**")), both]));
}

#[test]
fn a_run_never_governs_and_commits_only_when_told() {
    for may_commit in [false, true] {
        let bounds = super::run::Bounds { scope: vec![scope("a/**")], may_commit };
        let refusal = |capability, at| bounds.decide(capability, Target::Path(&path(at))).err();
        let allowed: Vec<_> = Capability::iter().filter(|it| refusal(*it, "a/x").is_none()).collect();
        assert_eq!(
            allowed,
            if may_commit { vec![Read, Commit, Write, UseBroker] } else { vec![Read, Write, UseBroker] }
        );
        assert_eq!([refusal(Read, "x"), refusal(Manage, "a/x")], [Some(Rule::OutsideScope), Some(Rule::OutsideRun)]);
    }
}

#[test]
fn any_doubt_closes_a_room_that_would_otherwise_be_open() {
    let mut facts = facts();
    facts.grant(A, &[Read], "**");
    assert_eq!(facts.floor(&[A, B]).unwrap().members().len(), 2);
    assert_eq!(facts.floor(&[]).unwrap_err(), Closed::EmptyRoster);
    let roster = vec![
        Member { name: "a".to_owned(), rights: Some(facts.rights(A, NOW)) },
        Member { name: "x".to_owned(), rights: None },
    ];
    assert_eq!(Floor::of(roster).unwrap_err(), Closed::UnresolvedMember { member: "x".to_owned() });
    facts.lose(Subject::Seat(B), 2, true);
    assert_eq!(facts.floor(&[A, B]).unwrap_err(), Closed::PartialLookup { member: B.to_string() });
}

fn random_facts(random: &mut Rng) -> Facts {
    let mut facts = facts();
    for made in 0..random.u64(1..14) {
        let (agent, other) = ([A, B, C][random.usize(..3)], [A, B, C][random.usize(..3)]);
        let capabilities = random.choose_multiple([Read, Commit, Manage], 2);
        let globs = [(); 2].map(|()| GLOBS[random.usize(..GLOBS.len())]);
        match random.u8(..10) {
            0 if made > 0 => facts.revoke(random.u64(1..=made)),
            1 => facts.seat(agent, random.bool().then_some(TEAM)),
            2 | 3 => _ = facts.grant_to(Subject::Team(TEAM), &capabilities, &globs),
            4 if made > 0 => _ = facts.grant_by((other, random.u64(1..=made)), agent, &capabilities),
            _ => {
                terms(facts.grant_to(Subject::Seat(agent), &capabilities, &globs)).expires_at_ms =
                    Some(NOW + random.i64(0..8))
            }
        }
    }
    facts
}

fn for_random_questions(check: impl Fn(&Facts, &mut Rng, Capability, &str)) {
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let facts = random_facts(&mut random);
        [Read, Commit, Manage]
            .into_iter()
            .for_each(|capability| PATHS.iter().for_each(|at| check(&facts, &mut random, capability, at)));
    }
}

#[test]
fn a_floor_allows_exactly_what_every_member_may_so_a_joiner_never_widens_it() {
    for_random_questions(|facts, _, capability, at| {
        for present in [&[A][..], &[A, B], &[A, B, OWNER], &[A, B, OWNER, C]] {
            let floor = facts.floor(present).unwrap().narrow(capability, Region::everything()).with_shortcuts();
            assert_eq!(
                floor.allows(Target::Path(&path(at))),
                present.iter().all(|agent| facts.refusal(*agent, capability, at).is_none())
            );
        }
    });
}

#[test]
fn an_envelope_never_widens_a_seat() {
    for_random_questions(|facts, _, capability, at| {
        let mut rights = facts.rights(A, NOW);
        let within = rights.decide(capability, Target::Path(&path(at))).is_ok();
        rights.envelope = None;
        assert!(!within || rights.decide(capability, Target::Path(&path(at))).is_ok());
    });
}

#[test]
fn the_order_of_records_never_matters() {
    for_random_questions(|facts, random, capability, at| {
        let mut shuffled = facts.clone();
        random.shuffle(&mut shuffled.records);
        let answer = |facts: &Facts| {
            facts.rights(A, NOW).decide(capability, Target::Path(&path(at))).map(|permit| (permit.grant, permit.scope))
        };
        assert_eq!(answer(facts), answer(&shuffled));
    });
}
