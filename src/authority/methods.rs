//! The closed list of calls that a service answers, by name.
//!
//! `Submit` and `Propose` are not here. They name content by hash, which proves nothing, so over a network they come
//! only together with their bytes: see [`super::commit::receive`].

use serde_json::value::RawValue;

use super::governance::{listing, rooms, teams};
use super::{
    Call, Caller, Context, collect, commit, content, create, drift, events, filesystems, governance, history, identity,
    proposals, runs, shares, trees, verify,
};
use crate::policy::rights::Rule;
use crate::wire::Answer;
use crate::{Code, Error, Result};

pub trait Method: Call {
    const NAME: &'static str;

    fn answer(self, cx: &Context<'_>) -> Result<Self::Reply> {
        check_open_to(cx.caller, Self::NAME)?;
        self.run(cx)
    }
}

fn check_open_to(caller: &Caller, method: &str) -> Result<()> {
    if caller.run_starter.is_some() && !FOR_RUNS.contains(&method) {
        let rule = Rule::OutsideRun;
        return Err(Error::new(Code::GrantDenied, rule.explanation()).with("rule", rule));
    }
    Ok(())
}

/// All that a working copy needs, and nothing that governs.
const FOR_RUNS: [&str; 17] = [
    "ask_hidden_rules",
    "attached",
    "broker_file",
    "check_changes",
    "diff",
    "get_commit",
    "get_fs_state",
    "get_sight",
    "guard",
    "list_backing_dirs",
    "list_dirs",
    "list_events",
    "list_landed",
    "log",
    "lookup",
    "prepare_attach",
    "repair",
];

pub fn params<T: serde::de::DeserializeOwned>(params: Option<&RawValue>) -> Result<T> {
    serde_json::from_str(params.map_or("null", RawValue::get))
        .map_err(|cause| Error::invalid(format!("the parameters are not valid: {cause}")).next("see the protocol"))
}

macro_rules! methods {
    ($($name:literal => $call:ty,)*) => {
        $(impl Method for $call {
            const NAME: &'static str = $name;
        })*

        pub const NAMES: &[&str] = &[$($name),*];

        /// The answer to a client of the service, as a line of JSON.
        pub fn dispatch(method: &str, given: Option<&RawValue>, cx: &Context<'_>) -> Result<Vec<u8>> {
            match method {
                $($name => {
                    check_open_to(cx.caller, method)?;
                    Answer::from(params::<$call>(given)?.run_for_client(cx)?).line()
                })*
                _ => Err(Error::invalid("there is no such method").next("see the protocol")),
            }
        }
    };
}

methods! {
    "accept_share" => shares::AcceptShare,
    "apply_change" => governance::ApplyChange,
    "ask_hidden_rules" => content::AskHiddenRules,
    "attached" => filesystems::Attached,
    "begin_create" => create::BeginCreate,
    "broker_file" => content::BrokerFile,
    "check_changes" => commit::CheckChanges,
    "collect" => collect::Collect,
    "create_team" => teams::CreateTeam,
    "diff" => trees::Diff,
    "discard_drift" => drift::DiscardDrift,
    "end_create" => create::EndCreate,
    "explain" => listing::Explain,
    "finish_commit" => commit::FinishCommit,
    "get_commit" => history::GetCommit,
    "get_fs_state" => filesystems::GetFsState,
    "get_proposal" => proposals::GetProposal,
    "get_rules" => proposals::GetRules,
    "get_sight" => content::GetSight,
    "guard" => content::Guard,
    "judge" => proposals::Judge,
    "list_agents" => identity::ListAgents,
    "list_audit" => listing::ListAudit,
    "list_backing_dirs" => filesystems::ListBackingDirs,
    "list_dirs" => trees::ListDirs,
    "list_drift" => drift::ListDrift,
    "list_events" => events::ListEvents,
    "list_fs" => filesystems::ListFs,
    "list_grants" => listing::ListGrants,
    "list_landed" => proposals::ListLanded,
    "list_offers" => shares::ListOffers,
    "list_proposals" => proposals::ListProposals,
    "list_rooms" => rooms::ListRooms,
    "list_teams" => teams::ListTeams,
    "log" => history::Log,
    "lookup" => trees::Lookup,
    "merge" => proposals::Merge,
    "plan_change" => governance::PlanChange,
    "plan_merge" => proposals::PlanMerge,
    "prepare_attach" => filesystems::PrepareAttach,
    "renew_run" => runs::RenewRun,
    "repair" => commit::Repair,
    "resolve_fs" => filesystems::ResolveFs,
    "set_room" => rooms::SetRoom,
    "set_tag" => history::SetTag,
    "share_fs" => shares::ShareFs,
    "stage_drift" => drift::StageDrift,
    "start_run" => runs::StartRun,
    "stop_seat" => teams::StopSeat,
    "unshare_fs" => shares::UnshareFs,
    "verify" => verify::Verify,
    "withdraw" => proposals::Withdraw,
}
