//! `section proposal`.

use clap::{Args, Subcommand};
use section::Result;
use section::api::{GetProposal, Landed, ProposalView, Withdraw};
use section::base::text::count;
use section::base::time;
use section::policy::review::Finding;
use section::records::{PathRecord, ProposalState};
use section::workcopy::verbs::Proposed;
use serde_json::json;

use super::commit::{check_landed, describe_landed};
use super::history::{byline, or_withheld};
use super::run::kept;
use super::status::short;
use crate::app::{App, Target};
use crate::args::FsArg;
use crate::comparison::Comparison;
use crate::output::Text;

#[derive(Args)]
pub struct Which {
    #[command(flatten)]
    fs: FsArg,
    /// The proposal's id, or a unique prefix of it
    id: String,
}

#[derive(Args)]
pub struct Remark {
    #[command(flatten)]
    which: Which,
    /// Your reasons
    #[arg(short = 'm', long, visible_alias = "message", value_name = "TEXT", allow_hyphen_values = true)]
    comment: Option<String>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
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

fn standing(it: &ProposalView) -> String {
    match it.state {
        ProposalState::Open if it.waiting_for.is_empty() => "review complete".to_owned(),
        ProposalState::Open => it.waiting_for.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "),
        ProposalState::Merged { commit_id } => format!("merged as {}", commit_id.short()),
        ProposalState::Replaced { replaced_by } => format!("replaced by {}", replaced_by.short()),
        closed => closed.word().to_owned(),
    }
}

fn title(it: &ProposalView) -> &str {
    or_withheld(&it.summary).lines().next().unwrap_or_default()
}

pub fn describe_proposed(text: &mut Text, Proposed { proposal, paths }: &Proposed) {
    text.line(format_args!(
        "Proposed {} ({}): {}",
        proposal.proposal_id.short(),
        count(paths.len(), "path"),
        title(proposal)
    ));
    text.some(paths, 20, |text, it| text.change(it.op, it.kind, &it.path));
    text.line(format_args!("Review: {}", standing(proposal)));
}

fn describe(text: &mut Text, it: &ProposalView) {
    text.line(format_args!("proposal {}", it.proposal_id));
    text.line(format_args!("Agent: {}", byline(&it.agent_name, &it.actor_name)));
    text.line(format_args!("Date:  {}", time::display(it.created_at_ms)));
    text.line(format_args!("Base:  {}", short(it.base_commit_id)));
    text.line(format_args!("State: {}", standing(it)));
    let mut block = |heading: String, lapsed: bool, body: &str| {
        text.line(format_args!(
            "{heading}{}",
            if lapsed { " (no longer counts: the right to it has ended)" } else { "" }
        ));
        body.lines().for_each(|line| text.line(format_args!("    {}", line.replace('\t', "    "))));
        text.line("");
    };
    block(String::new(), false, or_withheld(&it.summary));
    for review in &it.reviews {
        let heading = format!("{} by {}", if review.approved { "Approved" } else { "Rejected" }, review.agent_name);
        block(heading, review.lapsed, review.comment.as_deref().unwrap_or_default());
    }
    for check in &it.checks {
        let (result, onto) = (if check.passed { "passed" } else { "failed" }, short(check.onto_commit_id));
        let heading = format!("Check {} {result} on {onto}, by {}", check.name, check.agent_name);
        block(
            heading,
            check.lapsed,
            check.output.as_deref().unwrap_or("(its output is for those who may read every path)"),
        );
    }
}

impl Which {
    fn find(&self, app: &App) -> Result<(Target, ProposalView)> {
        let target = app.target(&self.fs.fs)?;
        target.client.call(GetProposal { fs: target.fs, proposal: self.id.clone() }).map(|it| (target, it))
    }
}

pub fn merge(app: &App, target: &Target, id: &str) -> Result<Landed> {
    let landed = target.client.merge(target.fs, id)?;
    check_landed(&landed)?;
    let merged = landed.commit.review.as_ref().map(|review| review.proposal_id);
    kept::finish_merged(app, |id| Some(id) == merged).map(|()| landed)
}

fn report(app: &App, done: &str, it: &ProposalView) -> Result<()> {
    app.out.print(&json!({ "proposal": it }), |text| {
        text.line(format_args!("{done} {}: {}", it.proposal_id.short(), title(it)));
        if it.state == ProposalState::Open {
            text.line(format_args!("Review: {}", standing(it)));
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
    pub fn run(self, app: &App) -> Result<()> {
        match self {
            Self::List { fs, all } => {
                let target = app.target(&fs.fs)?;
                let found = target.client.proposals(target.fs, all)?;
                let rows = found.iter().map(|it| {
                    let (author, when) = (byline(&it.agent_name, &it.actor_name), time::display(it.created_at_ms));
                    [it.proposal_id.short(), author, when, standing(it), title(it).to_owned()]
                });
                app.out.print(&json!({ "proposals": found }), |text| {
                    text.table(["PROPOSAL", "AUTHOR", "PROPOSED", "STATE", "SUMMARY"], rows, "No proposal is open.")
                })
            }
            Self::Show { which, stat } => {
                let (target, it) = which.find(app)?;
                let changed = if it.freed { it.base_commit_id } else { Some(it.proposal_id.snapshot()) };
                let (comparison, mut record) = (Comparison::between(&target, it.base_commit_id, changed)?, json!(it));
                record["paths"] =
                    json!(comparison.changes.iter().filter(|_| app.out.json).map(PathRecord::from).collect::<Vec<_>>());
                comparison.print(app, stat, json!({ "proposal": record }), |text| describe(text, &it))
            }
            Self::Approve(remark) => remark.sign(app, "Approved", |comment| Finding::Approved { comment }),
            Self::Reject(remark) => remark.sign(app, "Rejected", |comment| Finding::Rejected { comment }),
            Self::Withdraw(Which { fs, id }) => {
                let target = app.target(&fs.fs)?;
                report(app, "Withdrew", &target.client.call(Withdraw { fs: target.fs, proposal: id })?)
            }
            Self::Merge(Which { fs, id }) => {
                let target = app.target(&fs.fs)?;
                let landed = merge(app, &target, &id)?;
                let report = json!({ "commit": landed.commit, "displaced": landed.outside.displaced, "drifted": landed.outside.drifted });
                app.out.print(&report, |text| describe_landed(text, &landed))
            }
        }
    }
}
