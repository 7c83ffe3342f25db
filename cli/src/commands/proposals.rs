//! `section proposal`.

use clap::{Args, Subcommand};
use section::Result;
use section::api::{GetProposal, ProposalView, Withdraw};
use section::base::time;
use section::diff::Comparison;
use section::policy::review::Finding;
use section::records::ProposalState;
use serde_json::json;

use crate::app::{App, Target};
use crate::args::FsArg;
use crate::render::commits::{byline, describe_landed};
use crate::render::diff::{paths_for_report, print_comparison};
use crate::render::proposals::{describe_proposal, review_state, title};

#[derive(Args)]
pub(crate) struct Which {
    #[command(flatten)]
    fs: FsArg,
    /// The proposal's id, or a unique prefix of it
    id: String,
}

#[derive(Args)]
pub(crate) struct Remark {
    #[command(flatten)]
    which: Which,
    /// Your reasons
    #[arg(short = 'm', long, visible_alias = "message", value_name = "TEXT", allow_hyphen_values = true)]
    comment: Option<String>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// List the open proposals, newest first
    List {
        #[command(flatten)]
        fs: FsArg,
        /// Closed ones too
        #[arg(long)]
        all: bool,
    },
    /// Show a proposal, its reviews and checks, and what it changes
    Show {
        #[command(flatten)]
        which: Which,
        /// Count the changed lines instead of printing them
        #[arg(long)]
        stat: bool,
    },
    /// Sign your approval of a proposal
    Approve(Remark),
    /// Close a proposal without merging it
    Reject(Remark),
    /// Land a proposal that has its approvals and checks
    Merge(Which),
    /// Close a proposal of your own
    Withdraw(Which),
}

impl Which {
    fn find(&self, app: &App) -> Result<(Target, ProposalView)> {
        let target = app.target(&self.fs.fs)?;
        let proposal = target.client.call(GetProposal { fs: target.fs, proposal: self.id.clone() })?;
        Ok((target, proposal))
    }
}

fn report(app: &App, done: &str, it: &ProposalView) -> Result<()> {
    app.out.print(&json!({ "proposal": it }), |text| {
        text.line(format_args!("{done} {}: {}", it.proposal_id.short(), title(it)));
        if it.state == ProposalState::Open {
            text.line(format_args!("Review: {}", review_state(it)));
        }
    })
}

impl Remark {
    fn sign(self, app: &App, done: &str, finding: fn(String) -> Finding) -> Result<()> {
        let (target, seen) = self.which.find(app)?;
        report(app, done, &target.client.judge(&seen, finding(self.comment.unwrap_or_default()), String::new())?)
    }
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        match self {
            Self::List { fs, all } => {
                let target = app.target(&fs.fs)?;
                let found = target.client.proposals(target.fs, all)?;
                let rows = found.iter().map(|it| {
                    let (author, when) = (byline(&it.agent_name, &it.actor_name), time::display(it.created_at_ms));
                    [it.proposal_id.short(), author, when, review_state(it), title(it).to_owned()]
                });
                app.out.print(&json!({ "proposals": found }), |text| {
                    text.table(["PROPOSAL", "AUTHOR", "PROPOSED", "STATE", "SUMMARY"], rows, "No proposal is open.")
                })
            }
            Self::Show { which, stat } => {
                let (target, it) = which.find(app)?;
                let changed = if it.freed { it.base_commit_id } else { Some(it.proposal_id.snapshot()) };
                let (comparison, mut record) =
                    (Comparison::between(&target.client, target.fs, it.base_commit_id, changed)?, json!(it));
                record["paths"] = paths_for_report(app.out, &comparison);
                print_comparison(app.out, &comparison, stat, json!({ "proposal": record }), |text| {
                    describe_proposal(text, &it)
                })
            }
            Self::Approve(remark) => remark.sign(app, "Approved", |comment| Finding::Approved { comment }),
            Self::Reject(remark) => remark.sign(app, "Rejected", |comment| Finding::Rejected { comment }),
            Self::Withdraw(Which { fs, id }) => {
                let target = app.target(&fs.fs)?;
                report(app, "Withdrew", &target.client.call(Withdraw { fs: target.fs, proposal: id })?)
            }
            Self::Merge(Which { fs, id }) => {
                let target = app.target(&fs.fs)?;
                let landed = app.runner().merge_proposal(&target.client, target.fs, &id)?;
                let report = json!({ "commit": landed.commit, "displaced": landed.outside.displaced, "drifted": landed.outside.drifted });
                app.out.print(&report, |text| describe_landed(text, &landed))
            }
        }
    }
}
