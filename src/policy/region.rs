//! Sets of paths, built from scopes by union and intersection.

use std::collections::HashSet;

use schemars::JsonSchema;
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
    /// Any path at or beneath a directory. This is refused only if no such path can be inside.
    SomewhereIn(&'a RepoPath),
    /// Every path of a scope.
    Scope(&'a Scope),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Region {
    Scope(Scope),
    Union(Vec<Region>),
    /// This is never empty: the intersection of nothing would be everything.
    Intersection(Vec<Region>),
}

impl Region {
    pub fn everything() -> Self {
        Self::Scope(Scope::everything())
    }

    pub fn of(scopes: &[Scope]) -> Self {
        Self::union(scopes.iter().cloned().map(Self::Scope))
    }

    pub(crate) fn union(parts: impl IntoIterator<Item = Self>) -> Self {
        match <[Self; 1]>::try_from(parts.into_iter().collect::<Vec<_>>()) {
            Ok([only]) => only,
            Err(parts) => Self::Union(parts),
        }
    }

    pub(crate) fn intersect(self, other: Self) -> Self {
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
            Target::Anywhere => self.scopes().iter().any(|scope| self.may_span(scope)),
            Target::Path(path) => self.holds(&|scope| scope.matches(path)),
            Target::Beneath(dir) => self.holds(&|scope| scope.covers(dir)),
            Target::SomewhereIn(dir) => self.may_reach(dir),
            Target::Scope(wanted) => self.holds(&|scope| scope.includes(wanted)),
        }
    }

    pub fn is_everything(&self) -> bool {
        self.allows(Target::Beneath(&RepoPath::root()))
    }

    /// Says whether a directory is inside for its own sake, whatever it holds.
    pub(crate) fn allows_dir(&self, dir: &RepoPath) -> bool {
        self.holds(&|scope| scope.matches(dir) || scope.covers(dir))
    }

    /// Gives false only if nothing at or beneath `dir` is inside.
    pub(crate) fn may_reach(&self, dir: &RepoPath) -> bool {
        self.holds(&|scope| scope.may_reach(dir))
    }

    /// Says whether it may reach as far up as the start of `scope`. A region that holds anything does, for some scope
    /// of its own.
    pub(crate) fn may_span(&self, scope: &Scope) -> bool {
        self.holds(&|other| scope.prefix().is_within(other.prefix()))
    }

    /// Gives the scopes that it is built from and that lie wholly inside it.
    pub(crate) fn whole_scopes(&self) -> Vec<Scope> {
        self.scopes().into_iter().filter(|scope| self.allows(Target::Scope(scope))).cloned().collect()
    }

    /// Gives the same paths. In a large intersection, most are then found without asking every part.
    pub(crate) fn with_shortcuts(self) -> Self {
        match self {
            Self::Intersection(_) => Self::union(self.whole_scopes().into_iter().map(Self::Scope).chain([self])),
            _ => self,
        }
    }

    /// Gives the same paths, without the scopes that add or take none. Those would spell out names that lie outside.
    pub(crate) fn pruned(&self) -> Self {
        let bears = |scope: &&Scope| self.holds(&|other| other.may_meet(scope));
        self.keeping(&self.scopes().into_iter().filter(bears).map(Scope::as_str).collect())
    }

    fn keeping(&self, kept: &HashSet<&str>) -> Self {
        match self {
            Self::Scope(scope) if kept.contains(scope.as_str()) => self.clone(),
            Self::Scope(_) => Self::union([]),
            Self::Union(parts) => Self::union(parts.iter().map(|part| part.keeping(kept))),
            Self::Intersection(parts) => {
                let parts: Vec<Self> = parts.iter().map(|part| part.keeping(kept)).collect();
                let is_narrowest = |part: &&Self| part.scopes().iter().all(|scope| self.allows(Target::Scope(scope)));
                parts.iter().find(is_narrowest).cloned().unwrap_or(Self::Intersection(parts))
            }
        }
    }

    /// Gives each scope that it is built from, once.
    pub(crate) fn scopes(&self) -> Vec<&Scope> {
        match self {
            Self::Scope(scope) => vec![scope],
            Self::Union(parts) | Self::Intersection(parts) => {
                let mut seen = HashSet::new();
                parts.iter().flat_map(Self::scopes).filter(|&scope| seen.insert(scope.as_str())).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(globs: &[&str]) -> Region {
        Region::of(&globs.iter().map(|glob| Scope::parse(glob, &[]).unwrap()).collect::<Vec<_>>())
    }

    #[test]
    fn pruning_drops_the_names_that_lie_outside() {
        for own in ["docs/**", "docs/*.md", "**/*.md"] {
            assert_eq!(of(&[own]).intersect(of(&[own, "secret/**", "docs/secret/**"])).pruned(), of(&[own]));
        }
        let narrowed =
            of(&["docs/*.md", "src/**"]).intersect(of(&["docs/a*", "docs/secret/**", "merger-*/**"])).pruned();
        assert_eq!(narrowed.scopes().iter().map(|it| it.as_str()).collect::<Vec<_>>(), ["docs/*.md", "docs/a*"]);
    }

    #[test]
    fn pruning_keeps_the_same_paths() {
        let globs =
            ["**", "a", "a/**", "a/b", "a/b/**", "a/*", "*/b", "*/b/**", "**/c", "b/**", "b/*/c", "a/{b,c/c}", "*"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut some = || of(&random.clone().choose_multiple(globs, random.usize(1..4)));
            let region = Region::union([some().intersect(some()), some().intersect(some())]).intersect(some());
            let pruned = region.pruned();
            for _ in 0..40 {
                let names = (0..random.usize(1..5)).map(|_| ["a", "b", "c"][random.usize(..3)]);
                let path = names.fold(RepoPath::root(), |dir, name| dir.join(name));
                for target in [Target::Path(&path), Target::Beneath(&path)] {
                    assert_eq!(pruned.allows(target), region.allows(target), "{target:?} in {region:?}");
                }
            }
        }
    }
}
