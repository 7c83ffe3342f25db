//! Tells outside edits from commits that were written during a scan, so that a scan need not keep writers out.

use super::{Checkout, Scan};
use crate::Result;
use crate::base::path::{TEMPORARY, split};
use crate::store::Change;
use crate::store::object::ObjectRef;
use crate::store::reader::Store;

/// A path stays wrongly listed only if a commit races its recheck in each of this many rounds.
const ROUNDS: usize = 8;

/// The trees that the plain files may show at one moment.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Expected {
    pub height: u64,
    pub tree: Option<ObjectRef>,
    /// The parent's tree while the head is being written, and otherwise the same as `tree`.
    pub earlier_tree: Option<ObjectRef>,
}

impl Expected {
    pub(crate) fn settled(height: u64, tree: Option<ObjectRef>) -> Self {
        Self { height, tree, earlier_tree: tree }
    }
}

/// Takes out of a scan, which began at `scanned`, the differences that commits account for.
pub(crate) fn recheck(
    checkout: &dyn Checkout,
    store: &Store,
    scan: &mut Scan,
    scanned: Expected,
    current: impl Fn() -> Result<Expected>,
) -> Result<()> {
    // A scan that began while the head was being written needs a round even if nothing has changed since.
    let mut checked = Some(scanned).filter(|scanned| scanned.tree == scanned.earlier_tree);
    for _ in 0..ROUNDS {
        let now = current()?;
        if Some(now) == checked {
            break;
        }
        let mut changes = Vec::new();
        for difference in &scan.differences {
            let entry = |tree| store.find(tree, &difference.path).map(|node| node.map(|node| node.entry()));
            changes.push(Change {
                path: difference.path.clone(),
                old: entry(now.earlier_tree)?,
                new: entry(now.tree)?,
            });
        }
        let drifted = checkout.drifted(&changes)?;
        scan.differences.retain(|difference| drifted.binary_search(&difference.path).is_ok());
        scan.left_out.retain(|left_out| !split(&left_out.path).1.starts_with(TEMPORARY));
        checked = Some(now);
    }
    Ok(())
}
