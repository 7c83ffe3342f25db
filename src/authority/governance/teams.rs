//! Creating and listing teams, and stopping a seat's credentials. Seats come and go by signed records.

use std::collections::HashSet;

use serde_json::json;

use super::plan::Planner;
use crate::api::{CreateTeam, GrantSummary, ListTeams, SeatView, StopSeat, TeamView};
use crate::authority::policy_loader::PolicyLoader;
use crate::authority::{Context, Handler, mirror};
use crate::base::ids::{AgentId, TeamId};
use crate::base::text::check_name;
use crate::base::time;
use crate::control::Mode;
use crate::policy::action::Action;
use crate::policy::record::Subject;
use crate::records::EventKind;
use crate::{Code, Error, Result};

impl Handler for CreateTeam {
    fn run(self, cx: &Context<'_>) -> Result<TeamId> {
        let (name, team) = (self.name.trim_start_matches('@'), TeamId::random());
        check_name("team", name)?;
        let fs = cx.control().run(Mode::Announce(self.fs), |tx| {
            let (fs, _) = cx.admit(tx, self.fs, Action::Manage)?;
            if tx.teams(fs.id)?.iter().any(|(other, _)| other.eq_ignore_ascii_case(name)) {
                return Err(Error::new(Code::NameTaken, format!("`{name}` is already the name of a team")));
            }
            tx.insert_team(fs.id, name, team)?;
            tx.append_event(fs.id, EventKind::TeamCreated, cx.caller.agent, team, json!({ "name": name}))?;
            Ok(fs)
        })?;
        mirror::catch_up(cx, &fs);
        Ok(team)
    }
}

impl Handler for StopSeat {
    fn run(self, cx: &Context<'_>) -> Result<AgentId> {
        let (fs, agent) = cx.control().run(Mode::Announce(self.fs), |tx| {
            let (agent, principal) =
                Planner::new(cx, tx, self.fs, time::now())?.seat_to_stop(&self.team, &self.agent)?;
            tx.set_stopped(self.fs, agent, self.stopped)?;
            let change = if self.stopped { "stopped" } else { "resumed" };
            let data = json!({ "grantee": tx.agent_name(agent)?, "change": change, "principal_agent_id": principal });
            tx.append_event(self.fs, EventKind::SeatChanged, cx.caller.agent, agent, data)?;
            Ok((cx.open(tx, self.fs)?, agent))
        })?;
        mirror::catch_up(cx, &fs);
        Ok(agent)
    }
}

impl Handler for ListTeams {
    fn run(self, cx: &Context<'_>) -> Result<Vec<TeamView>> {
        cx.reading_policy(self.0, |tx, fs, access| {
            let (empty, now) = (PolicyLoader::open(tx, fs)?, time::now());
            let mut teams = Vec::new();
            for (name, team_id) in tx.teams(fs.id)? {
                let mut loader = empty.clone();
                loader.include(Subject::Team(team_id))?;
                let in_force =
                    loader.facts.held_by(Subject::Team(team_id), now).into_iter().filter(|held| held.reach.is_ok());
                let envelope = in_force.map(|held| Ok(GrantSummary::new(tx, &held.record, None)?.shown_to(access)));
                teams.push(TeamView { team_id, name, envelope: envelope.collect::<Result<_>>()?, seats: Vec::new() });
            }
            let mut seen = HashSet::new();
            for row in tx.unrevoked(fs.id)?.iter().filter(|row| !row.confers && seen.insert(row.subject)) {
                let Subject::Seat(agent_id) = row.subject else { continue };
                let rights = empty.clone().rights(agent_id, now)?;
                if let Some(team) = teams.iter_mut().find(|team| Some(team.team_id) == rights.team) {
                    let (role, capabilities) = (rights.role(), rights.capabilities());
                    team.seats.push(SeatView {
                        agent_id,
                        name: tx.agent_name(agent_id)?,
                        role,
                        capabilities,
                        stopped: rights.stopped,
                    });
                }
            }
            Ok(teams)
        })
    }
}
