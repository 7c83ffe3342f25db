//! The bounds of a run. They only ever narrow what its starter holds.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capability::Capability;
use super::region::{Region, Target};
use super::rights::Rule;
use super::scope::Scope;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Bounds {
    pub scope: Vec<Scope>,
    pub may_commit: bool,
}

impl Bounds {
    fn carries(&self, capability: Capability) -> bool {
        match capability {
            Capability::Read | Capability::Write | Capability::UseBroker => true,
            Capability::Commit => self.may_commit,
            _ => false,
        }
    }

    pub(crate) fn region(&self, capability: Capability) -> Region {
        Region::of(if self.carries(capability) { &self.scope } else { &[] })
    }

    pub(crate) fn decide(&self, capability: Capability, target: Target<'_>) -> Result<(), Rule> {
        if self.region(capability).allows(target) {
            Ok(())
        } else if self.carries(capability) {
            Err(Rule::OutsideScope)
        } else {
            Err(Rule::OutsideRun)
        }
    }
}
