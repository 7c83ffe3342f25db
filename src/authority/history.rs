//! Commits as a reader may see them, their names, and tags.

use serde_json::json;

use super::access::Access;
use super::pages::{Page, PagedHandler, ROWS_AT_ONCE};
use super::{Context, Handler, OpenFs, mirror};
use crate::api::{CommitView, GetCommit, Log, ReviewView, SetTag};
use crate::base::ids::{CommitId, FsId};
use crate::base::text::check_name;
use crate::control::commits::unknown_commit;
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::review::Finding;
use crate::records::{Commit, EventKind, Review};
use crate::store::diff::{Everything, NodeChange, View as _};
use crate::store::object::ObjectRef;
use crate::{Error, RepoPath, Result};

const HEAD: &str = "HEAD";

impl ReviewView {
    fn new(tx: &Tx<'_>, Review { proposal, verdicts }: &Review) -> Result<Self> {
        let (mut approvers, mut checks) = (Vec::new(), Vec::new());
        for verdict in verdicts.iter().map(|signed| &signed.verdict) {
            match &verdict.finding {
                Finding::Approved { .. } => approvers.push(tx.agent_name(verdict.by.agent_id)?),
                Finding::Checked { name, passed: true, .. } => checks.push(name.clone()),
                _ => {}
            }
        }
        Ok(Self {
            proposal_id: proposal.proposal_id,
            proposed_by: tx.agent_name(proposal.author.actor_agent_id)?,
            approvers,
            checks,
        })
    }
}

pub(super) fn sees_all_of(tx: &Tx<'_>, fs: &OpenFs, access: &Access, commit: &Commit) -> Result<bool> {
    // A merge's summary is its proposal's, which may speak of more than was left to land.
    let proposal = commit.review.as_ref().map(|review| &review.proposal);
    Ok(sees_all_between(tx, fs, access, commit.parent_commit_id, commit.root_tree)?
        && proposal.map_or(Ok(true), |it| sees_all_between(tx, fs, access, it.base_commit_id, it.root_tree))?)
}

pub(super) fn sees_all_between(
    tx: &Tx<'_>,
    fs: &OpenFs,
    access: &Access,
    from: Option<CommitId>,
    to: Option<ObjectRef>,
) -> Result<bool> {
    if access.reads_everything {
        return Ok(true);
    }
    let mut is_seen = |change: NodeChange| {
        for node in change.old.iter().chain(&change.new) {
            if !access.sees(&fs.store, &change.path, node)? {
                return Ok(false);
            }
        }
        Ok(true)
    };
    fs.store.walk_diff(&Everything, fs.root(tx, from)?, to, &RepoPath::root(), None, &mut is_seen)
}

impl CommitView {
    pub(super) fn new(tx: &Tx<'_>, fs: &OpenFs, access: &Access, commit: Commit) -> Result<Self> {
        let whole = sees_all_of(tx, fs, access, &commit)?;
        Ok(Self {
            commit_id: commit.commit_id,
            fs_id: commit.fs_id,
            parent_commit_id: commit.parent_commit_id,
            base_commit_id: commit.base_commit_id,
            agent_id: commit.agent_id,
            agent_name: tx.agent_name(commit.agent_id)?,
            actor_agent_id: commit.actor_agent_id,
            actor_name: tx.agent_name(commit.actor_agent_id)?,
            summary: whole.then_some(commit.summary),
            authorized_by: whole.then_some(commit.authorized_by),
            staging_snapshot: whole.then_some(commit.staging_snapshot),
            path_count: whole.then_some(commit.path_count),
            created_at_ms: commit.created_at_ms,
            materialization_state: commit.materialization_state,
            materialized_at_ms: commit.materialized_at_ms,
            error: if whole { commit.error } else { None },
            tags: tx.tags_of(commit.commit_id)?,
            review: commit.review.map(|review| ReviewView::new(tx, &review)).transpose()?,
        })
    }
}

/// Reads `HEAD`, a tag, or an id or unique prefix of one, followed by any number of `^` or one `~N`.
fn resolve(tx: &Tx<'_>, fs: FsId, word: &str) -> Result<Commit> {
    let (name, back) = match word.split_once('~') {
        Some((name, "")) => (name, 1),
        Some((name, steps)) => (name, steps.parse().map_err(|_| unknown_commit(word))?),
        None => (word.trim_end_matches('^'), word.matches('^').count() as u64),
    };
    let digits = name.strip_prefix("cmt_").unwrap_or(name).to_ascii_lowercase();
    let start = if name.eq_ignore_ascii_case(HEAD) {
        tx.head(fs)?
    } else if let Some((_, id)) = tx.tags(fs)?.into_iter().find(|(tag, _)| tag == name) {
        Some(tx.commit(fs, id)?)
    } else if !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        let mut found = tx.commits_with_prefix(fs, &format!("cmt_{digits}"))?;
        if found.len() > 1 {
            return Err(Error::invalid(format!("several commits start with `{name}`")).next("give more of the id"));
        }
        found.pop()
    } else {
        None
    };
    let height = start.and_then(|start| start.height.checked_sub(back)).ok_or_else(|| unknown_commit(word))?;
    tx.commits_from(fs, height, None, 1)?.pop().ok_or_else(|| unknown_commit(word))
}

impl Handler for GetCommit {
    fn run(self, cx: &Context<'_>) -> Result<CommitView> {
        cx.reading(self.fs, |tx, fs, access| CommitView::new(tx, fs, access, resolve(tx, fs.id, &self.name)?))
    }
}

impl Log {
    /// Gives the next commit from `height` down that changed the path. It jumps there, however many others lie between,
    /// and moves `height` below it.
    fn next_by_path(&self, tx: &Tx<'_>, fs: &OpenFs, access: &Access, height: &mut u64) -> Result<Option<Commit>> {
        // Until a store of version 1 is converted, any commit may be the one.
        let is_indexed = tx.is_store_current(fs.id)?;
        loop {
            let candidate = if is_indexed { tx.last_path_change(fs.id, &self.path, *height)? } else { *height };
            let Some(commit) = tx.commits_from(fs.id, candidate, None, 1)?.pop() else { return Ok(None) };
            *height = commit.height - 1;
            let before = fs.root(tx, commit.parent_commit_id)?;
            let is_unchanged =
                fs.store.walk_diff(access, before, commit.root_tree, &self.path, None, &mut |_| Ok(false))?;
            if !is_unchanged {
                return Ok(Some(commit));
            }
        }
    }

    fn top_height(&self, tx: &Tx<'_>, fs: &OpenFs) -> Result<u64> {
        let top = match fs.commit_under(tx, self.from)? {
            Some(id) => Some(tx.commit(self.fs, id)?),
            None if self.from.is_some() => None,
            None => tx.head(self.fs)?,
        };
        Ok(top.map_or(0, |commit| commit.height))
    }
}

impl PagedHandler for Log {
    fn fill(&self, cx: &Context<'_>, page: &mut Page<CommitView>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            let by = self.agent.as_deref().map(|word| tx.agent(word)).transpose()?.map(|agent| agent.agent_id);
            let (mut height, mut is_known_path) = (self.top_height(tx, fs)?, self.path.is_root() || self.limit == 0);
            while page.len() < self.limit {
                let commits = if self.path.is_root() {
                    tx.commits_from(fs.id, height, by, ROWS_AT_ONCE.min(self.limit - page.len()))?
                } else {
                    Vec::from_iter(self.next_by_path(tx, fs, access, &mut height)?)
                };
                let Some(oldest) = commits.last() else { break };
                (height, is_known_path) = (oldest.height - 1, true);
                for commit in commits.into_iter().filter(|commit| by.is_none_or(|agent| commit.agent_id == agent)) {
                    if !page.push(CommitView::new(tx, fs, access, commit)?) {
                        return Ok(());
                    }
                }
            }
            if is_known_path { Ok(()) } else { Err(self.path.unknown("any commit")) }
        })
    }
}

impl Handler for SetTag {
    fn run(self, cx: &Context<'_>) -> Result<CommitId> {
        check_name("tag", &self.name)?;
        if self.name.eq_ignore_ascii_case(HEAD) {
            return Err(Error::invalid("`HEAD` always names the head").next("choose another name"));
        }
        let (fs, commit) = cx.control().run(Mode::Announce(self.fs), |tx| {
            let (fs, access) = cx.admit(tx, self.fs, Action::Tag)?;
            access.check(Action::Tag, Target::Beneath(&RepoPath::root()))?;
            let commit = resolve(tx, fs.id, self.commit.as_deref().unwrap_or(HEAD))?.commit_id;
            tx.set_tag(fs.id, &self.name, commit)?;
            let data = json!({ "tag": self.name, "principal_agent_id": cx.caller.principal() });
            tx.append_event(fs.id, EventKind::TagMoved, cx.caller.agent, commit, data)?;
            Ok((fs, commit))
        })?;
        mirror::catch_up(cx, &fs);
        Ok(commit)
    }
}
