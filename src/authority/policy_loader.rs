//! Loads and verifies the policy records that bear on a question, and no others.

use std::collections::HashSet;
use std::sync::Arc;

use super::OpenFs;
use crate::Result;
use crate::base::ids::{AgentId, FsId};
use crate::base::time::Millis;
use crate::control::Tx;
use crate::control::policy::StoredRecord;
use crate::policy::floor::{Closed, Floor, Member};
use crate::policy::record::{Body, Generation, Record, SignedRecord, Subject};
use crate::policy::resolve::{Facts, Unreadable};
use crate::policy::review::ReviewRules;
use crate::policy::rights::Rights;

#[derive(Clone)]
pub(super) struct PolicyLoader<'a> {
    tx: &'a Tx<'a>,
    fs: FsId,
    pub facts: Facts,
    subjects: HashSet<Subject>,
    generations: HashSet<Generation>,
}

/// Gives the record in a row, if it is signed by whom it says and is filed as what it says.
pub(super) fn verified(tx: &Tx<'_>, fs: FsId, row: &StoredRecord) -> Result<Option<Record>> {
    Ok(verified_signed(tx, fs, row)?.map(|signed| signed.record))
}

pub(super) fn verified_signed(tx: &Tx<'_>, fs: FsId, row: &StoredRecord) -> Result<Option<SignedRecord>> {
    let Ok(signed) = serde_json::from_str::<SignedRecord>(&row.body) else { return Ok(None) };
    let record = &signed.record;
    let as_filed = (&record.name, record.generation, record.subject, record.confers())
        == (&row.name, row.generation, row.subject, row.confers);
    let signer = tx.installation(record.installation_id)?;
    let valid = as_filed && signer.is_some_and(|signer| signed.is_valid(fs, signer.agent_id, &signer.public_key));
    Ok(valid.then_some(signed))
}

/// Gives the rules in force. If their record is gone or does not verify, nobody can say what they allow.
pub(super) fn review_rules(tx: &Tx<'_>, fs: &OpenFs) -> Result<Option<ReviewRules>> {
    let generation = tx.fs(fs.id)?.rules_generation;
    if generation == 0 {
        return Ok(Some(ReviewRules::default()));
    }
    let record = tx.record_at(fs.id, generation)?.map(|row| verified(tx, fs.id, &row)).transpose()?.flatten();
    Ok(match record.filter(|record| record.actor == fs.definition.record.owner_agent_id).map(|record| record.body) {
        Some(Body::Rules(rules)) => Some(rules),
        _ => None,
    })
}

impl<'a> PolicyLoader<'a> {
    pub(super) fn open(tx: &'a Tx<'a>, fs: &OpenFs) -> Result<Self> {
        let facts = Facts {
            owner: fs.definition.record.owner_agent_id,
            records: Vec::new(),
            unreadable: Vec::new(),
            missing: tx.missing_generation(fs.id, tx.fs(fs.id)?.generation)?,
            stopped: tx.stopped_agents(fs.id)?,
        };
        Ok(Self { tx, fs: fs.id, facts, subjects: HashSet::new(), generations: HashSet::new() })
    }

    /// Adds the records of `subject`, of its team, and of every manager that they rest on.
    pub(super) fn include(&mut self, subject: Subject) -> Result<()> {
        if subject == Subject::Seat(self.facts.owner) || !self.subjects.insert(subject) {
            return Ok(());
        }
        for row in self.tx.records_about(self.fs, subject)? {
            self.add(&row)?;
        }
        if let Subject::Seat(agent) = subject
            && let Some(team) = self.facts.team_of(agent)
        {
            self.include(Subject::Team(team))?;
        }
        Ok(())
    }

    fn add(&mut self, row: &StoredRecord) -> Result<()> {
        if !self.generations.insert(row.generation) {
            return Ok(());
        }
        // A revoked record never comes without its revocation.
        self.add_generation(row.ended_by)?;
        let Some(record) = verified(self.tx, self.fs, row)? else {
            let (name, generation) = (row.name.clone(), row.generation);
            self.facts.unreadable.push(Unreadable { subject: row.subject, name, generation, confers: row.confers });
            return Ok(());
        };
        let record = Arc::new(record);
        self.facts.records.push(record.clone());
        self.add_generation(record.delegation)?;
        if record.confers() { self.include(Subject::Seat(record.principal)) } else { Ok(()) }
    }

    fn add_generation(&mut self, generation: Option<Generation>) -> Result<()> {
        if let Some(generation) = generation
            && let Some(row) = self.tx.record_at(self.fs, generation)?
        {
            self.add(&row)?;
        }
        Ok(())
    }

    pub(super) fn rights(&mut self, agent: AgentId, now: Millis) -> Result<Rights> {
        self.include(Subject::Seat(agent))?;
        Ok(self.facts.rights(agent, now))
    }

    pub(super) fn floor(&mut self, room: &str, now: Millis) -> Result<Result<Floor, Closed>> {
        let Some(roster) = self.tx.roster(self.fs, room)? else { return Ok(Err(Closed::UnknownRoom)) };
        let members = roster.into_iter().map(|word| {
            Ok(match self.tx.find_agent(&word)? {
                Some(agent) => Member { rights: Some(self.rights(agent.agent_id, now)?), name: agent.name },
                None => Member { name: word, rights: None },
            })
        });
        Ok(Floor::of(members.collect::<Result<_>>()?))
    }
}
