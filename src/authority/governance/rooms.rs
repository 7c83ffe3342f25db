//! Room rosters, and what their floors allow.

use serde_json::json;
use strum::IntoEnumIterator;

use crate::api::{FloorLine, ListRooms, RoomState, RoomStatus, SetRoom};
use crate::authority::access::Access;
use crate::authority::policy_loader::PolicyLoader;
use crate::authority::{Caller, Context, Handler, OpenFs, mirror};
use crate::base::ids::AgentId;
use crate::base::text::check_name;
use crate::base::{limits, time};
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::capability::Capability;
use crate::policy::floor::Floor;
use crate::policy::region::{Region, Target};
use crate::policy::scope::Scope;
use crate::records::EventKind;
use crate::{Error, RepoPath, Result};

fn unknown_room(name: &str) -> Error {
    Error::invalid(format!("no room is called `{name}`")).next("`section room list FS` shows the rooms")
}

impl Handler for SetRoom {
    fn run(mut self, cx: &Context<'_>) -> Result<()> {
        check_name("room", &self.name)?;
        if let Some(members) = &mut self.members {
            limits::check("members of a room", members.len(), limits::ROOM_MEMBERS)?;
            for word in members.iter().filter(|word| word.parse::<AgentId>().is_err()) {
                check_name("agent", word)?;
            }
            members.sort();
            members.dedup();
        }
        let fs = cx.control().run(Mode::Announce(self.fs), |tx| {
            // Dropping a member widens the floor on any path, so a roster is for those who manage them all.
            let (fs, access) = cx.admit(tx, self.fs, Action::Manage)?;
            access.check(Action::Manage, Target::Beneath(&RepoPath::root()))?;
            if self.members.is_none() && tx.roster(fs.id, &self.name)?.is_none() {
                return Err(unknown_room(&self.name));
            }
            tx.set_roster(fs.id, &self.name, self.members.as_deref())?;
            let data = json!({ "name": self.name, "members": self.members });
            tx.append_event(fs.id, EventKind::RoomChanged, cx.caller.agent, &self.name, data)?;
            Ok(fs)
        })?;
        mirror::catch_up(cx, &fs);
        Ok(())
    }
}

/// The caller's rights outside any room, and in the one that it is in, if that is open. That one sees the answer.
type Accesses<'a> = (&'a Access, Option<&'a Access>);

fn floor_line(floor: &Floor, (access, present): Accesses<'_>, capability: Capability) -> Option<FloorLine> {
    let own = Some(access.region(capability)).filter(|own| own.allows(Target::Anywhere))?;
    let shared = floor.narrow(capability, own.clone());
    let reachable = shared
        .scopes()
        .into_iter()
        .filter(|scope| shared.may_span(scope) && present.is_some_and(|present| present.may_name(scope)));
    let (whole, in_part): (Vec<Scope>, Vec<Scope>) =
        reachable.cloned().partition(|scope| shared.allows(Target::Scope(scope)));
    let keeps_all =
        |region: Region| own.scopes().iter().all(|scope| region.allows(Target::Scope(scope)) || !own.may_span(scope));
    let narrowing = floor.members().iter().filter(|(_, rights)| !keeps_all(rights.region(capability)));
    Some(FloorLine {
        capability,
        allowed: shared.allows(Target::Anywhere),
        scope: whole,
        in_part,
        narrowed_by: narrowing.map(|(name, _)| name.clone()).collect(),
    })
}

fn status(tx: &Tx<'_>, fs: &OpenFs, access: Accesses<'_>, name: String) -> Result<RoomStatus> {
    let members = tx.roster(fs.id, &name)?.ok_or_else(|| unknown_room(&name))?;
    Ok(match PolicyLoader::open(tx, fs)?.floor(&name, time::now())? {
        Err(reason) => RoomStatus {
            name,
            members,
            state: RoomState::Closed,
            closed: Some(reason),
            empty: false,
            floor: Vec::new(),
        },
        Ok(floor) => {
            let floor: Vec<FloorLine> = Capability::iter().filter_map(|it| floor_line(&floor, access, it)).collect();
            RoomStatus {
                name,
                members,
                state: RoomState::Open,
                closed: None,
                empty: !floor.iter().any(|line| line.allowed),
                floor,
            }
        }
    })
}

impl Handler for ListRooms {
    fn run(self, cx: &Context<'_>) -> Result<Vec<RoomStatus>> {
        // An agent in a closed room must still be able to find out why.
        let outside = Context { caller: &Caller { room: None, ..cx.caller.clone() }, ..*cx };
        outside.reading_policy(self.fs, |tx, fs, access| {
            let present = Access::current(tx, fs, cx.caller).ok();
            let names = self.name.map_or_else(|| tx.rooms(fs.id), |name| Ok(vec![name]))?;
            names.into_iter().map(|name| status(tx, fs, (access, present.as_deref()), name)).collect()
        })
    }
}
