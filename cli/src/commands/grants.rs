//! `section fs grant`, `revoke`, `grants`, `explain` and `audit`.

use std::path::PathBuf;

use clap::Args;
use section::Result;
use section::api::{self, AuditPage, GrantSummary, Intent, ListAudit, ListGrants, Terms};
use section::base::time::{self, Millis};
use section::policy::capability::{Capability, words};
use section::policy::record::Body;
use serde_json::json;

use crate::app::App;
use crate::args::FsArg;

#[derive(Args)]
pub(crate) struct Expiry {
    /// When it ends: a date, a time, or a span such as 90s, 2h or 7d
    #[arg(long, value_name = "WHEN")]
    expires: Option<String>,
}

impl Expiry {
    pub(crate) fn read(&self) -> Result<Option<Millis>> {
        self.expires.as_deref().map(time::parse_when).transpose()
    }
}

pub(crate) fn until(expires_at_ms: Option<Millis>) -> String {
    expires_at_ms.map(|end| format!(" until {}", time::display(end))).unwrap_or_default()
}

#[derive(Args)]
pub(crate) struct Rights {
    /// reader, contributor, reviewer, writer or manager
    #[arg(long, required_unless_present = "capabilities", conflicts_with = "capabilities")]
    role: Option<String>,
    /// Of: read, commit, write, review, merge, gate, deploy, act-as, use-broker, manage
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    capabilities: Vec<String>,
    /// Only these paths, such as 'docs/**'; may be repeated [default: the whole FS]
    #[arg(long, value_name = "GLOB")]
    scope: Vec<String>,
    #[command(flatten)]
    expiry: Expiry,
}

impl Rights {
    pub(crate) fn terms(self) -> Result<Terms> {
        Ok(Terms {
            expires_at_ms: self.expiry.read()?,
            role: self.role,
            capabilities: self.capabilities,
            scope: self.scope,
        })
    }
}

#[derive(Args)]
pub(crate) struct DryRun {
    /// Check it and say what would happen, but write nothing
    #[arg(long)]
    dry_run: bool,
}

fn scope_of(summary: &GrantSummary) -> String {
    let shown = summary.grant.iter().flat_map(|grant| &grant.scope).map(ToString::to_string);
    let scope = words(shown.chain(summary.scope_withheld.then(|| "(not shown)".to_owned())));
    if summary.cut_down { format!("{scope} (within its grantor's)") } else { scope }
}

fn rights_of(summary: &GrantSummary) -> String {
    let delegated = summary.delegation.iter().map(|it| format!("{} in {}", words(&it.operations), words(&it.teams)));
    words(summary.grant.iter().map(|grant| words(&grant.capabilities)).chain(delegated))
}

pub(crate) fn describe(summary: &GrantSummary) -> String {
    let scope = Some(scope_of(summary))
        .filter(|scope| !matches!(scope.as_str(), "" | "**"))
        .map(|scope| format!(" on {scope}"));
    format!("{}: {}{}{}", summary.grantee, rights_of(summary), scope.unwrap_or_default(), until(summary.expires_at_ms))
}

/// Plans, signs and reports any change to the grants.
pub(crate) fn change(app: &App, fs: &FsArg, intent: &Intent, DryRun { dry_run }: DryRun) -> Result<()> {
    let target = app.target(&fs.fs)?;
    let plan = target.client.change_grants(target.fs, intent, dry_run)?;
    if !dry_run {
        app.announce_rights(target.fs);
    }
    let (grant, resigned) = match intent {
        Intent::Revoke { .. } => (None, &plan.granted[..]),
        _ => (plan.granted.first(), &[][..]),
    };
    let report = json!({ "dry_run": dry_run, "grant": grant, "revoked": plan.revoked, "lapsed": plan.lapsed, "resigned": resigned });
    app.out.print(&report, |text| {
        let mut say = |done: &str, planned: &str, what: String| {
            text.line(format_args!("{} {what}", if dry_run { planned } else { done }))
        };
        for it in &plan.revoked {
            say("Revoked", "Would revoke", describe(it));
        }
        for it in &plan.lapsed {
            say("Ended with its grantor's `manage`:", "Would end too, unless you pass --resign:", describe(it));
        }
        for it in resigned {
            say("Signed anew", "Would sign anew", describe(it));
        }
        if let Some(it) = grant {
            say("Granted", "Would grant", describe(it));
        }
        if plan.records.iter().any(|record| record.body == Body::Seat { team: None }) {
            say("Removed", "Would remove", "the seat.".to_owned());
        }
        if plan.records.is_empty() {
            text.line("Nothing stands to be revoked.");
        }
    })
}

#[derive(Args)]
pub(crate) struct Grant {
    #[command(flatten)]
    fs: FsArg,
    /// An agent, or @TEAM to set the envelope that bounds the team's seats
    grantee: String,
    #[command(flatten)]
    rights: Rights,
    /// Set this grant beside the grantee's usual one, instead of replacing it
    #[arg(long, value_name = "STEM")]
    name: Option<String>,
    #[command(flatten)]
    dry_run: DryRun,
}

impl Grant {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        change(
            app,
            &self.fs,
            &Intent::Grant { grantee: self.grantee, terms: self.rights.terms()?, name: self.name },
            self.dry_run,
        )
    }
}

#[derive(Args)]
pub(crate) struct Revoke {
    #[command(flatten)]
    fs: FsArg,
    /// An agent or @TEAM for all that it holds, or one grant's name or id
    target: String,
    /// Keep what a revoked manager granted, by signing it anew in your own name
    #[arg(long, alias = "re-sign")]
    resign: bool,
    #[command(flatten)]
    dry_run: DryRun,
}

impl Revoke {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        change(app, &self.fs, &Intent::Revoke { target: self.target, resign: self.resign }, self.dry_run)
    }
}

pub(crate) fn list(app: &App, fs: &str) -> Result<()> {
    let target = app.target(fs)?;
    let all = target.client.call(ListGrants(target.fs))?;
    let rows = all.iter().map(|it| {
        let role = it.grant.as_ref().map_or_else(|| "delegate".to_owned(), |grant| grant.role.to_string());
        [
            it.grantee.clone(),
            role,
            rights_of(it),
            scope_of(it),
            it.expires_at_ms.map(time::display).unwrap_or_default(),
            it.grantor.clone(),
            it.name.clone(),
        ]
    });
    let header = ["GRANTEE", "ROLE", "MAY", "SCOPE", "EXPIRES", "FROM", "NAME"];
    app.out.print(&json!({ "grants": all }), |text| text.table(header, rows, "No grant stands."))
}

#[derive(Args)]
pub(crate) struct Explain {
    #[command(flatten)]
    fs: FsArg,
    agent: String,
    capability: String,
    /// From the FS's root [default: anywhere in it]
    path: Option<PathBuf>,
}

impl Explain {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let (capability, target) = (Capability::parse(&self.capability)?, app.target(&self.fs.fs)?);
        let path = match &self.path {
            Some(typed) if typed.is_absolute() => Some(app.path_in(target.root.as_deref(), typed)?),
            Some(typed) => Some(app.path_in(None, typed)?),
            None => None,
        };
        let answer = target.client.call(api::Explain { fs: target.fs, agent: self.agent.clone(), capability, path })?;
        app.out.print(&answer, |text| {
            let verdict = if answer.allowed { "Allowed" } else { "Refused" };
            let on_path = answer.path.as_ref().map(|path| format!(" on `{path}`")).unwrap_or_default();
            text.line(format_args!(
                "{verdict}: `{capability}` for {}{on_path}: {} ({})",
                self.agent, answer.reason, answer.rule
            ));
            if let Some(grant) = &answer.grant {
                text.line(format_args!("Grant  {}, from {} ({})", describe(grant), grant.grantor, grant.name));
            }
            if let Some(scope) = &answer.scope {
                text.line(format_args!("Scope  {scope}"));
            }
            if let Some(team) = &answer.team {
                text.line(format_args!("Team   {team}, whose envelope bounds the grant"));
            }
        })
    }
}

pub(crate) fn audit(app: &App, fs: &str) -> Result<()> {
    let (target, mut after) = (app.target(fs)?, None);
    loop {
        let AuditPage { lines, cursor } = target.client.call(ListAudit { fs: target.fs, after })?;
        for line in &lines {
            let (entry, room) =
                (&line.entry, line.entry.room.as_ref().map(|room| format!(", room {room}")).unwrap_or_default());
            app.out.stream(line, |text| {
                text.line(format_args!(
                    "{}  {}  {:<5}  {}  (scope {}{room})",
                    time::display(entry.at_ms),
                    line.agent_name,
                    entry.action,
                    entry.path,
                    entry.scope.as_ref().map_or_else(|| "not shown".to_owned(), ToString::to_string)
                ));
            })?;
        }
        after = cursor;
        if after.is_none() {
            return Ok(());
        }
    }
}
