//! `section agent`.

use clap::Subcommand;
use section::Result;
use section::api::ListAgents;
use section::client::home::Login;
use serde_json::json;

use crate::app::App;

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Log in on this machine; the first time, this makes the agent and its key
    Login {
        name: String,
        /// The one-time token from `sectiond invite`, which a service needs
        #[arg(long, value_name = "TOKEN")]
        invite: Option<String>,
    },
    /// Say which agent commands run as here
    Identify,
    /// List the agents that the authority knows
    List,
}

fn print_login(app: &App, lead: &str, login: &Login) -> Result<()> {
    let agent = json!({ "agent_id": login.agent_id, "name": login.name, "installation_id": login.installation_id, "fingerprint": login.fingerprint() });
    app.out.print(&json!({ "agent": agent }), |text| {
        text.line(format_args!("{lead}{} ({})", login.name, login.agent_id));
        if lead.is_empty() {
            text.line(format_args!("Key {}", login.fingerprint()));
        }
    })
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        match self {
            Self::Login { name, invite } => {
                print_login(app, "Logged in as ", &app.home.log_in(&app.config()?, &name, invite)?)
            }
            Self::Identify => print_login(app, "", &app.client()?.login),
            Self::List => {
                let logins = app.home.logins(&app.config()?)?;
                let agents = if logins.is_empty() { Vec::new() } else { app.client()?.call(ListAgents)? };
                let is_here = |id| logins.iter().any(|login| login.agent_id == id);
                let listed: Vec<_> = agents.iter().map(|it| json!({ "agent_id": it.agent_id, "name": it.name, "logged_in_here": is_here(it.agent_id) })).collect();
                let rows = agents.iter().map(|it| {
                    [
                        it.name.clone(),
                        it.agent_id.to_string(),
                        if is_here(it.agent_id) { "yes" } else { "no" }.to_owned(),
                    ]
                });
                app.out.print(&json!({ "agents": listed }), |text| {
                    text.table(["NAME", "ID", "LOGGED IN HERE"], rows, "No agent has logged in yet.")
                })
            }
        }
    }
}
