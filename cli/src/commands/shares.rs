//! `section fs share`, `unshare`, `available` and `accept`.

use clap::Args;
use section::Result;
use section::api::{AcceptShare, AcceptedShare, ListOffers, ShareFs, UnshareFs};
use section::base::ids::ShareId;
use section::policy::capability::words;
use serde_json::json;

use super::grants::{Expiry, until};
use crate::app::App;
use crate::args::FsArg;

#[derive(Args)]
pub(crate) struct Share {
    #[command(flatten)]
    fs: FsArg,
    agent: String,
    #[command(flatten)]
    expiry: Expiry,
}

impl Share {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let (expires_at_ms, target) = (self.expiry.read()?, app.target(&self.fs.fs)?);
        let share = target.client.call(ShareFs { fs: target.fs, agent: self.agent.clone(), expires_at_ms })?;
        app.out.print(&json!({ "share": share }), |text| {
            text.line(format_args!("Shared with {}{}: {}", self.agent, until(expires_at_ms), share.share_id));
        })
    }
}

#[derive(Args)]
pub(crate) struct Unshare {
    #[command(flatten)]
    fs: FsArg,
    agent: String,
}

impl Unshare {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = app.target(&self.fs.fs)?;
        let withdrawn = target.client.call(UnshareFs { fs: target.fs, agent: self.agent.clone() })?;
        app.out.print(&json!({ "withdrawn": withdrawn }), |text| {
            let what = if withdrawn.is_empty() { "There was no share with" } else { "Withdrew the share with" };
            text.line(format_args!("{what} {}. Its grants stand until `section fs revoke`.", self.agent));
        })
    }
}

pub(crate) fn available(app: &App) -> Result<()> {
    let offers = app.client()?.call(ListOffers)?;
    let rows = offers.iter().map(|offer| {
        let state = if offer.share.accepted_at_ms.is_some() { "accepted" } else { "waiting" };
        [
            offer.fs.record.name.clone(),
            words(offer.fs.role),
            format!("{state}{}", until(offer.share.expires_at_ms)),
            offer.share.share_id.to_string(),
        ]
    });
    app.out.print(&json!({ "available": offers }), |text| {
        text.table(["FS", "ROLE", "STATE", "SHARE"], rows, "Nothing is shared with you.")
    })
}

#[derive(Args)]
pub(crate) struct Accept {
    share_id: String,
}

impl Accept {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let AcceptedShare { offer, binding } =
            app.client()?.call(AcceptShare(self.share_id.trim().parse::<ShareId>()?))?;
        app.out.print(&json!({ "share": offer.share, "fs": offer.fs, "credential_binding": binding }), |text| {
            text.line(format_args!("Accepted {0}. Next: section fs attach {0} DIR", offer.fs.record.name));
        })
    }
}
