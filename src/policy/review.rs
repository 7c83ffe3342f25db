//! Review: which paths need it, what a reviewer or a gate signs, and when a proposal has had enough of it.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::action::Action;
use super::scope::Scope;
use super::signing::Signature;
use crate::RepoPath;
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CommitId, FsId, InstallationId, ProposalId};

/// The approvals and checks apply to every proposal. Protection only decides what may not land without one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReviewRules {
    pub protect: Vec<Scope>,
    pub approvals: usize,
    pub required_checks: BTreeSet<String>,
    /// A result still counts after the head has moved, although it has not seen what merging now gives.
    pub allow_stale_checks: bool,
}

impl Default for ReviewRules {
    fn default() -> Self {
        Self { protect: Vec::new(), approvals: 1, required_checks: BTreeSet::new(), allow_stale_checks: false }
    }
}

/// Who signed something, and in whose name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Party {
    pub agent_id: AgentId,
    pub actor_agent_id: AgentId,
    pub installation_id: InstallationId,
}

impl Party {
    pub(crate) fn is_among(&self, agents: &[AgentId]) -> bool {
        agents.contains(&self.agent_id) || agents.contains(&self.actor_agent_id)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Finding {
    Approved {
        comment: String,
    },
    Rejected {
        comment: String,
    },
    /// `onto` is the head that the proposal was merged with for the check.
    Checked {
        name: String,
        onto: Option<CommitId>,
        passed: bool,
        output_hash: Hash,
    },
}

impl Finding {
    pub fn action(&self) -> Action {
        if matches!(self, Self::Checked { .. }) { Action::Gate } else { Action::Review }
    }
}

/// A proposal never changes, so its id and its hash say exactly what was seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Verdict {
    pub fs_id: FsId,
    pub proposal_id: ProposalId,
    pub changes_hash: Hash,
    pub by: Party,
    pub finding: Finding,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignedVerdict {
    pub verdict: Verdict,
    pub signature: Signature,
}

/// What stands between a proposal and its merge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(tag = "need", rename_all = "snake_case")]
pub enum Unmet {
    #[strum(to_string = "it has {given} of {required} approvals")]
    Approvals { given: usize, required: usize },
    #[strum(to_string = "the check `{name}` has not run")]
    CheckMissing { name: String },
    #[strum(to_string = "the check `{name}` failed")]
    CheckFailed { name: String },
    #[strum(to_string = "the check `{name}` ran before the head moved")]
    CheckStale { name: String },
    #[strum(to_string = "its author may no longer write all of its paths")]
    Author,
    #[strum(to_string = "it conflicts with later commits, at {paths}")]
    Conflict { paths: String },
}

impl ReviewRules {
    /// Gives the glob that keeps a change to `path` from landing directly. A symlink stands for all that it could lead
    /// to, and a file for the directory whose place it takes.
    pub(crate) fn protecting(&self, path: &RepoPath, is_dir_only: bool, is_symlink: bool) -> Option<&Scope> {
        self.protect.iter().find(|glob| {
            glob.matches(path)
                || glob.covers(path)
                || (!is_dir_only && glob.prefix().is_within(path))
                || (is_symlink && glob.may_lie_beneath(path))
        })
    }

    /// `verdicts` are those whose signers hold the right to them. One agent counts once, in whichever seats it acts.
    pub(crate) fn unmet(&self, authors: &[AgentId], verdicts: &[&Verdict], head: Option<CommitId>) -> Vec<Unmet> {
        let (mut heard, mut given) = (authors.to_vec(), 0);
        for Verdict { by, finding, .. } in verdicts {
            if matches!(finding, Finding::Approved { .. }) && !by.is_among(&heard) {
                heard.extend([by.agent_id, by.actor_agent_id]);
                given += 1;
            }
        }
        let check = |wanted: &String| {
            let result = verdicts.iter().rev().find_map(|verdict| match &verdict.finding {
                Finding::Checked { name, onto, passed, .. } if name == wanted => Some((*onto, *passed)),
                _ => None,
            });
            let name = wanted.clone();
            match result {
                None => Some(Unmet::CheckMissing { name }),
                Some((onto, _)) if onto != head && !self.allow_stale_checks => Some(Unmet::CheckStale { name }),
                Some((_, passed)) => (!passed).then_some(Unmet::CheckFailed { name }),
            }
        };
        let approvals = (given < self.approvals).then_some(Unmet::Approvals { given, required: self.approvals });
        approvals.into_iter().chain(self.required_checks.iter().filter_map(check)).collect()
    }
}
