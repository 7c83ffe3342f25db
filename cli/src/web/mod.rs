//! `section web`: a console for the browser. It is one page and one endpoint, and asks the authority as any command does.

mod api;
mod auth;
mod console;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use clap::Args;
use section::api::{Cursor, GetFsState};
use section::base::error::Context;
use section::base::ids::new_token;
use section::base::net;
use section::{Error, Result};
use serde_json::{Value, json};
use tokio::sync::watch;

use self::api::Request;
use self::console::Console;
use crate::app::App;

const PAGE: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str =
    concat!(include_str!("page/parts.js"), include_str!("page/views.js"), include_str!("page/shell.js"));
/// A wait for news ends after this long, so that no connection looks dead.
const LONGEST_WAIT: Duration = Duration::from_secs(25);

#[derive(Args)]
pub(crate) struct Web {
    /// An id, a name or a path [default: the FS around the current directory]
    fs: Option<String>,
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long)]
    port: Option<u16>,
}

impl Web {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = app.target_or_here(self.fs.as_deref())?;
        let (client, fs) = (target.client.clone(), target.fs);
        let state = client.call(GetFsState(fs))?;
        let (announce, last_seq) = watch::channel(state.last_seq);
        let port = self.port.unwrap_or(0);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener =
            listener.doing(&format!("port {port}")).map_err(|error| error.next("choose another `--port`"))?;
        listener.set_nonblocking(true).doing("listening")?;
        let token = new_token();
        let url = format!("http://{}/?token={token}", listener.local_addr().doing("listening")?);
        app.out.print(&json!({ "url": url }), |text| {
            text.line(format_args!(
                "The console for {}, as {}. Whoever has this link can act as you:",
                state.summary.record.name, client.login.name
            ));
            text.line(&url);
        })?;

        std::thread::spawn(move || {
            // The page hears of a refusal from its own calls, and the right may come back.
            loop {
                let cursor = Cursor::Seq(*announce.borrow());
                let _ = client.follow(fs, cursor, &mut |event| {
                    announce.send_replace(event.seq);
                    Ok(())
                });
                std::thread::sleep(Duration::from_secs(2));
            }
        });
        let console = Arc::new(Console { app: app.clone(), target, token, last_seq, runs: Mutex::default() });
        let routes = Router::new()
            .route("/", get(page))
            .route("/api", post(answer))
            .layer(axum::middleware::from_fn_with_state(console.clone(), auth::authenticate))
            .with_state(console);
        net::wait(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await }).doing("serving")
    }
}

/// Only this script and this style may run, and the script cannot turn text into markup.
async fn page() -> Response {
    let nonce = new_token();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    let inline = format!(
        r#"<style nonce="{nonce}">{STYLE}</style><script type="module" nonce="{nonce}">{SCRIPT}</script></head>"#
    );
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(PAGE.replace("</head>", &inline))).into_response()
}

async fn answer(State(console): State<Arc<Console>>, body: Bytes) -> Result<Response> {
    let request =
        serde_json::from_slice(&body).map_err(|cause| Error::invalid(format!("the request is not valid: {cause}")))?;
    if let Request::Wait { after } = request {
        let mut last_seq = console.last_seq.clone();
        // With no news, the page is told the same number again.
        let _ = tokio::time::timeout(LONGEST_WAIT, last_seq.wait_for(|seq| *seq > after)).await;
    }
    let result: Value = tokio::task::spawn_blocking(move || console.answer(request)).await.doing("answering")??;
    Ok(([(header::CONTENT_TYPE, "application/json")], json!({ "result": result }).to_string()).into_response())
}
