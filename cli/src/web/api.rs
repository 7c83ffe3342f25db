//! What the page asks for. Every answer is a page's worth, however large the FS or the change.

use section::api::{
    Cursor, Explain, GetCommit, GetFsState, GetProposal, GetRules, ListDirs, ListEvents, ListGrants, ListProposals,
    Log, Lookup, ProposalView, Withdraw,
};
use section::base::ids::CommitId;
use section::diff::{Comparison, FilePatch, LineKind};
use section::policy::capability::Capability;
use section::policy::review::Finding;
use section::records::{Event, EventKind, PathRecord};
use section::staging::Origin;
use section::store::Entry;
use section::store::merge::is_binary;
use section::{Error, RepoPath, Result};
use section_runs::{RunSummary, Runner, Sharing};
use serde::Deserialize;
use serde_json::{Value, json};

use super::console::Console;
use crate::render::runs::run_report;

const ROWS: u64 = 50;
const PATHS: usize = 200;
const TEXT_BYTES: usize = 256 << 10;

/// What a list of changes belongs to.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Subject {
    Between(Option<CommitId>, Option<CommitId>),
    Run(String),
}

#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Request {
    /// This is answered like `Overview`, once there is an event after this one.
    Wait {
        after: u64,
    },
    Overview,
    Events {
        before: u64,
    },
    Commits {
        from: Option<CommitId>,
    },
    Commit {
        name: String,
    },
    Proposals {
        all: bool,
        before: Option<u64>,
    },
    Proposal {
        id: String,
    },
    Changes {
        of: Subject,
        skip: usize,
    },
    Patch {
        of: Subject,
        path: RepoPath,
    },
    Browse {
        commit: String,
        path: RepoPath,
        skip: usize,
    },
    Runs,
    Access,
    Explain {
        agent: String,
        capability: Capability,
        path: Option<RepoPath>,
    },
    Approve {
        id: String,
        comment: String,
    },
    Reject {
        id: String,
        comment: String,
    },
    Withdraw {
        id: String,
    },
    Merge {
        id: String,
    },
    ShareRun {
        run: String,
        how: Sharing,
        message: String,
    },
    DiscardRun {
        run: String,
    },
}

fn proposal_json(it: &ProposalView) -> Value {
    let mut view = json!(it);
    view["waiting_for"] = it.waiting_for.iter().map(ToString::to_string).collect();
    view["snapshot"] = json!(it.proposal_id.snapshot());
    view
}

/// Returns a patch as lines for the page to lay out, with no more than `TEXT_BYTES` of text.
fn patch_json(patch: &FilePatch) -> Value {
    let (mut lines, mut bytes_left) = (Vec::new(), TEXT_BYTES);
    let whole = patch.each_line(|line| {
        let mark = if line.kind == LineKind::HunkHeader { "@" } else { line.kind.prefix() };
        let text = String::from_utf8_lossy(&line.text[..line.text.len().min(bytes_left)]);
        lines.push((mark, line.numbers, text.into_owned()));
        bytes_left = bytes_left.checked_sub(line.text.len() + 32).ok_or(())?;
        Ok::<_, ()>(())
    });
    let (modes, is_cut) = (patch.modes(), whole.is_err());
    json!({ "path": patch.path, "modes": modes, "binary": patch.is_binary(), "purged": patch.is_purged(), "lines": lines, "cut": is_cut })
}

impl Console {
    pub(super) fn answer(&self, request: Request) -> Result<Value> {
        let (client, fs) = (&self.target.client, self.target.fs);
        let proposal = |proposal| client.call(GetProposal { fs, proposal });
        let judge =
            |id, finding| Ok::<_, Error>(proposal_json(&client.judge(&proposal(id)?, finding, String::new())?));
        Ok(match request {
            Request::Wait { .. } | Request::Overview => {
                let state = client.call(GetFsState(fs))?;
                let open = client.call(ListProposals { fs, all: false, before: None, limit: ROWS })?.len();
                json!({ "fs": state.summary, "agent": client.login.name, "last_seq": state.last_seq, "open": open })
            }
            Request::Events { before } => {
                let after = before.saturating_sub(2 * ROWS + 1);
                let limit = before.saturating_sub(after + 1);
                let events = client.call(ListEvents { fs, after: Cursor::Seq(after), limit, validate: false })?;
                let is_news = |event: &&Event| {
                    !matches!(event.kind, EventKind::CommitMaterialized | EventKind::FsAttached | EventKind::FsError)
                };
                json!({ "events": events.iter().rev().filter(is_news).collect::<Vec<_>>(), "next": after + 1 })
            }
            Request::Commits { from } => {
                json!(client.call(Log { fs, from, path: RepoPath::root(), agent: None, limit: ROWS })?)
            }
            Request::Commit { name } => json!(client.call(GetCommit { fs, name })?),
            Request::Proposals { all, before } => {
                client.call(ListProposals { fs, all, before, limit: ROWS })?.iter().map(proposal_json).collect()
            }
            Request::Proposal { id } => proposal_json(&proposal(id)?),
            Request::Changes { of, skip } => self.compare(of, RepoPath::root(), |comparison| {
                // A directory that comes or goes with its files says nothing more than they do.
                let mut listed = Vec::new();
                for (index, change) in comparison.changes.iter().enumerate() {
                    let next = comparison.changes.get(index + 1);
                    if !change.is_dir_only() || !next.is_some_and(|next| next.path.is_beneath(&change.path)) {
                        listed.push(change);
                    }
                }
                let shown: Vec<PathRecord> =
                    listed.iter().skip(skip).take(PATHS).map(|it| PathRecord::from(*it)).collect();
                Ok(json!({ "paths": shown, "total": listed.len() }))
            })?,
            Request::Patch { of, path } => self.compare(of, path.clone(), |mut comparison| {
                let mut patches = Vec::new();
                comparison.changes.retain(|change| change.path == path);
                comparison.each_patch(|patch| {
                    patches.push(patch_json(&patch));
                    Ok(())
                })?;
                Ok(patches.into())
            })?,
            Request::Browse { commit, path, skip } => self.browse(commit, path, skip)?,
            Request::Runs => json!(self.own_runs()?),
            Request::Access => json!({ "grants": client.call(ListGrants(fs))?, "rules": client.call(GetRules(fs))? }),
            Request::Explain { agent, capability, path } => {
                json!(client.call(Explain { fs, agent, capability, path })?)
            }
            Request::Approve { id, comment } => judge(id, Finding::Approved { comment })?,
            Request::Reject { id, comment } => judge(id, Finding::Rejected { comment })?,
            Request::Withdraw { id } => proposal_json(&client.call(Withdraw { fs, proposal: id })?),
            Request::Merge { id } => {
                json!(self.app.runner().merge_proposal(client, fs, &id)?.commit)
            }
            Request::ShareRun { run, how, message } => {
                let (shared, kept) = self.with_run(&run, |runner| runner.share(&run, how, message))?;
                run_report(&run, kept.is_some(), Some(&shared))
            }
            Request::DiscardRun { run } => {
                self.with_run(&run, |runner| runner.discard(&run))?;
                Value::Null
            }
        })
    }

    fn own_runs(&self) -> Result<Vec<RunSummary>> {
        let own = (self.target.fs, self.target.client.caller().installation);
        let mut runs = self.app.runner().list()?;
        runs.retain(|run| (run.fs_id, run.starter_installation_id) == own);
        Ok(runs)
    }

    fn with_run<T>(&self, name: &str, work: impl FnOnce(&Runner<'_>) -> Result<T>) -> Result<T> {
        let _turn = self.runs.lock();
        if !self.own_runs()?.iter().any(|run| run.name == name) {
            return Err(Error::invalid(format!("you have no run called `{name}` here")).next("see the list of runs"));
        }
        work(&self.app.runner())
    }

    fn compare(
        &self,
        of: Subject,
        within: RepoPath,
        look: impl FnOnce(Comparison<'_>) -> Result<Value>,
    ) -> Result<Value> {
        match of {
            Subject::Between(from, to) => {
                look(Comparison::between_at(&self.target.client, self.target.fs, from, to, within)?)
            }
            Subject::Run(name) => self.with_run(&name, |runner| runner.compare(&name, look)),
        }
    }

    fn browse(&self, name: String, path: RepoPath, skip: usize) -> Result<Value> {
        let (client, fs) = (&self.target.client, self.target.fs);
        let commit = client.call(GetCommit { fs, name })?.commit_id;
        let entry = client.call(Lookup { fs, commit: Some(commit), paths: vec![path.clone()] })?.pop().flatten();
        Ok(match entry.ok_or_else(|| path.unknown(&commit.short()))? {
            Entry::Dir => {
                let listed = client.call(ListDirs::one(fs, commit, path))?;
                let mut children: Vec<_> = listed.into_iter().flat_map(|dir| dir.entries).collect();
                children.sort_by_key(|(_, entry)| !entry.is_dir());
                let shown = children.iter().skip(skip).take(PATHS);
                let shown: Vec<Value> =
                    shown.map(|(name, it)| json!({ "name": name, "kind": it.kind(), "size": it.size() })).collect();
                json!({ "commit": commit, "kind": "dir", "children": shown, "total": children.len() })
            }
            Entry::Symlink { target } => {
                json!({ "commit": commit, "kind": "symlink", "target": String::from_utf8_lossy(&target) })
            }
            Entry::File { size, .. } => {
                let bytes = client.read(fs, &Origin { commit, path }, size.min(TEXT_BYTES as u64))?;
                let text = (!is_binary(&bytes)).then(|| String::from_utf8_lossy(&bytes));
                json!({ "commit": commit, "kind": "file", "size": size, "text": text, "cut": size > bytes.len() as u64 })
            }
        })
    }
}
