//! Whether changes may land. The authority asks this before it accepts them, and an audit asks it again afterwards.

use super::action::Action;
use super::region::Target;
use super::review::ReviewRules;
use super::scope::Scope;
use crate::RepoPath;
use crate::store::Kind;
use crate::store::change::Outline;

/// Where a list of changes comes from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ChangeList {
    /// The list holds all that its author sent.
    Submitted,
    /// The list is the difference between two trees, so it lacks whatever its author sent that was made already.
    Recorded,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Denial<'a, E> {
    /// The author lacks a right, for the reason that `decide` gave.
    NoRight(E),
    /// This glob of the review rules covers the path.
    Protected(&'a Scope),
}

/// Gives, for each change, the permit behind it or the reason that it is denied. `changes` are in tree order.
///
/// `decide` says whether the author may take an action on a target. `protection` holds the review rules if the changes
/// are to land without review, and their author is not the owner.
pub(crate) fn check_changes<'a, P: Clone, E>(
    action: Action,
    changes: &[impl Outline],
    list: ChangeList,
    protection: Option<&'a ReviewRules>,
    decide: impl Fn(Action, Target<'_>) -> Result<P, E>,
) -> Vec<Result<P, Denial<'a, E>>> {
    // Changing a path needs `read` on it too, because an agent must not replace what it cannot see.
    let may_change = |target: Target<'_>| {
        let permit = decide(action, target)?;
        decide(Action::Read, target)?;
        Ok(permit)
    };
    let mut decisions = check_rights(changes, list, may_change);
    let Some(rules) = protection else { return decisions };
    for (change, decision) in changes.iter().zip(&mut decisions) {
        let is_symlink = change.new_kind() == Some(Kind::Symlink);
        if decision.is_ok()
            && let Some(glob) = rules.protecting(change.path(), change.is_dir_only(), is_symlink)
        {
            *decision = Err(Denial::Protected(glob));
        }
    }
    decisions
}

fn check_rights<'a, P: Clone, E>(
    changes: &[impl Outline],
    list: ChangeList,
    may_change: impl Fn(Target<'_>) -> Result<P, E>,
) -> Vec<Result<P, Denial<'a, E>>> {
    if let Ok(permit) = may_change(Target::Beneath(&RepoPath::root())) {
        return changes.iter().map(|_| Ok(permit.clone())).collect();
    }
    // This goes backwards, so that what lies beneath a directory is decided before the directory is.
    let mut decisions: Vec<Result<P, Denial<'a, E>>> = Vec::with_capacity(changes.len());
    let mut next_path: Option<&RepoPath> = None;
    for change in changes.iter().rev() {
        let path = change.path();
        let own = may_change(Target::Path(path));
        let decision = if change.old_kind() == Some(Kind::Dir) && change.new_kind().is_some() {
            // A file may take a directory's place only where nothing unseen could be lost with it.
            own.and_then(|_| may_change(Target::Beneath(path)))
        } else if own.is_ok() || !change.is_dir_only() {
            own
        } else if list == ChangeList::Recorded {
            // The change that the directory was made or removed for may be missing from the list.
            may_change(Target::SomewhereIn(path))
        } else if let Some(Ok(inner)) = decisions.last()
            && next_path.is_some_and(|next| next.is_beneath(path))
        {
            // A directory may be made or removed for the sake of an allowed change beneath it.
            Ok(inner.clone())
        } else {
            may_change(Target::Beneath(path))
        };
        decisions.push(decision.map_err(Denial::NoRight));
        next_path = Some(path);
    }
    decisions.reverse();
    decisions
}
