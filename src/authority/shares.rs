//! Sharing: how an agent finds out about an FS that it may read.

use super::policy_loader::PolicyLoader;
use super::{Context, Handler};
use crate::api::{AcceptShare, AcceptedShare, FsSummary, ListOffers, Offer, ShareFs, UnshareFs};
use crate::base::ids::{FsId, ShareId};
use crate::base::time;
use crate::control::shares::Share;
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::{Code, Error, Result};

fn shares_of(tx: &Tx<'_>, fs: FsId, agent: &str) -> Result<Vec<Share>> {
    let mut shares = tx.shares_with(tx.agent(agent)?.agent_id, time::now())?;
    shares.retain(|share| share.fs_id == fs);
    Ok(shares)
}

impl Handler for ShareFs {
    fn run(self, cx: &Context<'_>) -> Result<Share> {
        cx.control().run(Mode::Write, |tx| {
            let (fs, _) = cx.admit(tx, self.fs, Action::Manage)?;
            let (agent, now) = (tx.agent(&self.agent)?, time::now());
            let rights = PolicyLoader::open(tx, &fs)?.rights(agent.agent_id, now)?;
            rights.decide(Action::Read.needs(), Target::Anywhere).map_err(|rule| {
                Error::new(
                    Code::GrantDenied,
                    format!("{} cannot read {}: {}", agent.name, fs.name(), rule.explanation()),
                )
                .with("rule", rule)
                .next(format!(
                    "first run `section fs grant {} {} --role reader`",
                    fs.name(),
                    agent.name
                ))
            })?;
            let mut share = shares_of(tx, self.fs, &self.agent)?.pop().unwrap_or(Share {
                share_id: ShareId::random(),
                fs_id: self.fs,
                agent_id: agent.agent_id,
                shared_by: cx.caller.agent,
                created_at_ms: now,
                expires_at_ms: None,
                accepted_at_ms: None,
                revoked_at_ms: None,
            });
            share.expires_at_ms = self.expires_at_ms;
            tx.put_share(&share)?;
            Ok(share)
        })
    }
}

impl Handler for UnshareFs {
    fn run(self, cx: &Context<'_>) -> Result<Vec<Share>> {
        cx.control().run(Mode::Write, |tx| {
            cx.admit(tx, self.fs, Action::Manage)?;
            let mut shares = shares_of(tx, self.fs, &self.agent)?;
            for share in &mut shares {
                share.revoked_at_ms = Some(time::now());
                tx.put_share(share)?;
            }
            Ok(shares)
        })
    }
}

impl Handler for ListOffers {
    fn run(self, cx: &Context<'_>) -> Result<Vec<Offer>> {
        cx.control().read(|tx| {
            let offer = |share: Share| Ok(cx.summary(tx, tx.fs(share.fs_id)?)?.map(|fs| Offer { share, fs }));
            tx.shares_with(cx.caller.agent, time::now())?
                .into_iter()
                .filter_map(|share| offer(share).transpose())
                .collect()
        })
    }
}

impl Handler for AcceptShare {
    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        cx.control().run(Mode::Write, |tx| {
            let now = time::now();
            let found = tx.shares_with(cx.caller.agent, now)?.into_iter().find(|share| share.share_id == self.0);
            let mut share = found.ok_or_else(|| {
                Error::new(Code::UnknownShare, format!("{} is not yours, or has expired or been withdrawn", self.0))
            })?;
            let (fs, access) = cx.admit(tx, share.fs_id, Action::Read)?;
            share.accepted_at_ms.get_or_insert(now);
            tx.put_share(&share)?;
            let offer = Offer { share, fs: FsSummary::new(tx.fs(fs.id)?, &access) };
            Ok(AcceptedShare { offer, binding: cx.bind_credential(tx, fs.id)? })
        })
    }
}
