//! The closed list of requests that a service answers by name.
//!
//! [`Submit`](super::Submit), [`Propose`](super::Propose) and [`TakeSnapshot`](super::TakeSnapshot) are not in it. They
//! name content by hash, which proves nothing, so over a network they come only together with their bytes.

use super::Request;

/// A request that is sent to a service as a name and its parameters.
pub trait Method: Request {
    const NAME: &'static str;
}

/// Calls the macro `$with` on the name and the request type of every method.
macro_rules! every_method {
    ($with:ident) => {
        $with! {
            "accept_share" => AcceptShare,
            "apply_change" => ApplyChange,
            "apply_purge" => ApplyPurge,
            "ask_hidden_rules" => AskHiddenRules,
            "attached" => Attached,
            "begin_create" => BeginCreate,
            "begin_remove" => BeginRemove,
            "broker_file" => PresignFile,
            "check_changes" => CheckChanges,
            "collect" => Collect,
            "create_team" => CreateTeam,
            "diff" => Diff,
            "discard_drift" => DiscardDrift,
            "end_create" => EndCreate,
            "end_remove" => EndRemove,
            "explain" => Explain,
            "finish_commit" => FinishCommit,
            "get_commit" => GetCommit,
            "get_fs_state" => GetFsState,
            "get_proposal" => GetProposal,
            "get_rules" => GetRules,
            "get_sight" => GetReadScope,
            "guard" => Guard,
            "hold_snapshot" => HoldSnapshot,
            "judge" => SubmitVerdict,
            "list_agents" => ListAgents,
            "list_audit" => ListAudit,
            "list_backing_dirs" => ListBackingDirs,
            "list_chunks" => ListChunks,
            "list_dirs" => ListDirs,
            "list_drift" => ListDrift,
            "list_events" => ListEvents,
            "list_fs" => ListFs,
            "list_grants" => ListGrants,
            "list_landed" => ListLanded,
            "list_offers" => ListOffers,
            "list_proposals" => ListProposals,
            "list_rooms" => ListRooms,
            "list_snapshots" => ListSnapshots,
            "list_teams" => ListTeams,
            "log" => Log,
            "lookup" => Lookup,
            "merge" => Merge,
            "move_project" => MoveProject,
            "plan_change" => PlanChange,
            "plan_merge" => PlanMerge,
            "plan_purge" => PlanPurge,
            "plan_remove" => PlanRemove,
            "prepare_attach" => PrepareAttach,
            "release_snapshot" => ReleaseSnapshot,
            "renew_run" => RenewRun,
            "repair" => Repair,
            "resolve_fs" => ResolveFs,
            "set_room" => SetRoom,
            "set_tag" => SetTag,
            "share_fs" => ShareFs,
            "stage_drift" => StageDrift,
            "start_run" => StartRun,
            "stop_seat" => StopSeat,
            "unshare_fs" => UnshareFs,
            "verify" => Verify,
            "withdraw" => Withdraw,
        }
    };
}
pub(crate) use every_method;

macro_rules! name_methods {
    ($($name:literal => $request:ident,)*) => {
        $(impl Method for super::$request {
            const NAME: &'static str = $name;
        })*

        pub const METHOD_NAMES: &[&str] = &[$($name),*];
    };
}
every_method!(name_methods);
