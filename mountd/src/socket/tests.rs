//! Both ends of the socket, with a handler in place of a working copy.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use section::api::working_copy::{AnyRequest, ListExport, SetMountPoints, Status};
use section::workcopy::IsCancelled;
use section::{Code, Error, Result};

use super::client::DaemonClient;
use super::memory::MemoryBudget;
use super::protocol::{AGENT_SOCKET, Message, SOCKET};
use super::server::{MAX_CONNECTIONS, MessageHandler, Server, SocketKind};

/// This takes the given time over each request.
struct Slow(Duration);

impl MessageHandler for Slow {
    fn mapped_writes(&self) -> u64 {
        0
    }

    fn perform(&self, _: AnyRequest, _: Arc<IsCancelled>) -> serde_json::Result<Vec<u8>> {
        std::thread::sleep(self.0);
        serde_json::to_vec(&Ok::<_, Error>(()))
    }

    fn follow_rights(&self) {}

    fn rescan(&self) -> Result<()> {
        Ok(())
    }

    fn stop(&self, _: &dyn Fn(&Result<()>)) -> ! {
        panic!("the daemon was stopped")
    }
}

/// Either socket ends up under the usual name, as the agent's does in a sandbox.
fn serve(kind: SocketKind, verb_seconds: u64) -> (tempfile::TempDir, Arc<Server>) {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::bind(dir.path(), kind).unwrap();
    if kind == SocketKind::Agent {
        std::fs::rename(dir.path().join(AGENT_SOCKET), dir.path().join(SOCKET)).unwrap();
    }
    let serving = server.clone();
    std::thread::spawn(move || serving.serve(&Arc::new(Slow(Duration::from_secs(verb_seconds)))));
    (dir, server)
}

fn connect(dir: &Path) -> Result<DaemonClient> {
    Ok(DaemonClient::connect(dir, Path::new("/work"))?)
}

fn ask(client: &mut DaemonClient, message: Message) -> Result<()> {
    client.exchange_within(&message, 2)?
}

#[test]
fn the_agent_socket_refuses_what_only_a_supervisor_needs() {
    let (dir, _) = serve(SocketKind::Agent, 0);
    let mut client = connect(dir.path()).unwrap();
    let requests = [SetMountPoints(Vec::new()).into(), ListExport.into()].map(Message::Request);
    for message in requests.into_iter().chain([Message::Stop, Message::FollowRights]) {
        assert_eq!(ask(&mut client, message).unwrap_err().code(), Code::GrantDenied);
    }
    ask(&mut client, Message::Request(Status.into())).unwrap();
}

#[test]
fn heartbeats_carry_a_verb_past_the_limit_on_silence() {
    let (dir, server) = serve(SocketKind::Full, 4);
    let error = ask(&mut connect(dir.path()).unwrap(), Message::Request(Status.into())).unwrap_err();
    assert!(error.to_string().starts_with("the daemon of /work (process "), "{error}");

    std::thread::spawn(move || {
        loop {
            server.send_heartbeats();
            std::thread::sleep(Duration::from_millis(300));
        }
    });
    ask(&mut connect(dir.path()).unwrap(), Message::Request(Status.into())).unwrap();
}

#[test]
fn connections_beyond_the_bound_are_refused_until_one_closes() {
    let (dir, _) = serve(SocketKind::Agent, 0);
    let mut clients: Vec<_> = (0..MAX_CONNECTIONS).map(|_| connect(dir.path()).unwrap()).collect();
    assert_eq!(connect(dir.path()).err().unwrap().code(), Code::MountBusy);
    clients.pop();
    ask(&mut connect(dir.path()).unwrap(), Message::Request(Status.into())).unwrap();
}

#[test]
fn a_verb_from_a_client_of_another_version_is_refused() {
    let (dir, _) = serve(SocketKind::Full, 0);
    let mut stream = UnixStream::connect(dir.path().join(SOCKET)).unwrap();
    stream.write_all(b"{\"request\":{\"status\":null}}\n").unwrap();
    let reply = BufReader::new(stream).lines().next().unwrap().unwrap();
    let error = serde_json::from_str::<Result<()>>(&reply).unwrap().unwrap_err();
    assert!(error.to_string().contains("another version of Section"), "{error}");
}

#[test]
fn unfinished_requests_share_one_memory_budget() {
    let (dir, _) = serve(SocketKind::Agent, 0);
    let part = vec![b' '; 50 << 20];
    let mut streams: Vec<_> = (0..3).map(|_| UnixStream::connect(dir.path().join(SOCKET)).unwrap()).collect();
    let taken: Vec<bool> = streams.iter_mut().map(|stream| stream.write_all(&part).is_ok()).collect();
    assert_eq!(taken, [true, true, false]);
    ask(&mut connect(dir.path()).unwrap(), Message::Request(Status.into())).unwrap();
}

#[test]
fn a_reply_larger_than_the_budget_fits_only_when_it_is_alone() {
    let budget = MemoryBudget::default();
    let (mut first, mut second) = (budget.reserve(), budget.reserve());
    assert!(first.resize(1 << 30));
    assert!(!second.resize(1 << 20));
    drop(first);
    assert!(second.resize(1 << 20));
}
