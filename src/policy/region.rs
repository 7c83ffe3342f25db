//! Sets of paths, built from scopes by union and intersection.

use serde::{Deserialize, Serialize};

use super::scope::Scope;
use crate::RepoPath;

/// What a capability is wanted on.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// Any part of the FS, as for status or attach.
    Anywhere,
    Path(&'a RepoPath),
    /// All that is or could be beneath a directory.
    Beneath(&'a RepoPath),
    /// Every path of a scope.
    Scope(&'a Scope),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Region {
    Scope(Scope),
    Union(Vec<Region>),
    /// Never empty: the intersection of nothing would be everything.
    Intersection(Vec<Region>),
}

impl Region {
    pub fn everything() -> Self {
        Self::Scope(Scope::everything())
    }

    pub fn of(scopes: &[Scope]) -> Self {
        Self::union(scopes.iter().cloned().map(Self::Scope))
    }

    pub fn union(parts: impl IntoIterator<Item = Self>) -> Self {
        match <[Self; 1]>::try_from(parts.into_iter().collect::<Vec<_>>()) {
            Ok([only]) => only,
            Err(parts) => Self::Union(parts),
        }
    }

    pub fn intersect(self, other: Self) -> Self {
        match self {
            _ if other.is_everything() || self == other => self,
            _ if self.is_everything() => other,
            Self::Intersection(parts) if parts.contains(&other) => Self::Intersection(parts),
            Self::Intersection(parts) => Self::Intersection(parts.into_iter().chain([other]).collect()),
            _ => Self::Intersection(vec![self, other]),
        }
    }

    fn holds(&self, test: &impl Fn(&Scope) -> bool) -> bool {
        match self {
            Self::Scope(scope) => test(scope),
            Self::Union(parts) => parts.iter().any(|part| part.holds(test)),
            Self::Intersection(parts) => !parts.is_empty() && parts.iter().all(|part| part.holds(test)),
        }
    }

    pub fn allows(&self, target: Target<'_>) -> bool {
        match target {
            Target::Anywhere => self.scopes().iter().any(|scope| self.overlaps(scope)),
            Target::Path(path) => self.holds(&|scope| scope.matches(path)),
            Target::Beneath(dir) => self.holds(&|scope| scope.covers(dir)),
            Target::Scope(wanted) => self.holds(&|scope| scope.includes(wanted)),
        }
    }

    pub fn is_everything(&self) -> bool {
        self.allows(Target::Beneath(&RepoPath::root()))
    }

    /// Whether a directory is inside for its own sake, whatever it holds.
    pub fn allows_dir(&self, dir: &RepoPath) -> bool {
        self.holds(&|scope| scope.matches(dir) || scope.covers(dir))
    }

    /// False only if nothing at or beneath `dir` is inside.
    pub fn may_reach(&self, dir: &RepoPath) -> bool {
        self.holds(&|scope| scope.may_reach(dir))
    }

    /// False only if no path of `scope` is inside.
    pub fn overlaps(&self, scope: &Scope) -> bool {
        self.holds(&|other| other.prefix().is_root() || scope.prefix().is_within(other.prefix()))
    }

    /// The scopes that it is built from and that lie wholly inside it.
    pub fn whole_scopes(&self) -> Vec<Scope> {
        self.scopes().into_iter().filter(|scope| self.allows(Target::Scope(scope))).cloned().collect()
    }

    /// The same paths. In a large intersection, most are then found without asking every part.
    pub fn with_shortcuts(self) -> Self {
        match self {
            Self::Intersection(_) => Self::union(self.whole_scopes().into_iter().map(Self::Scope).chain([self])),
            _ => self,
        }
    }

    /// Each scope that it is built from, once.
    pub fn scopes(&self) -> Vec<&Scope> {
        match self {
            Self::Scope(scope) => vec![scope],
            Self::Union(parts) | Self::Intersection(parts) => {
                parts.iter().flat_map(Self::scopes).fold(Vec::new(), |mut all, scope| {
                    if !all.contains(&scope) {
                        all.push(scope);
                    }
                    all
                })
            }
        }
    }
}
