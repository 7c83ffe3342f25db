//! The daemon's end of a socket. Each socket has its own bounds, so a run cannot crowd out its supervisor.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::sys::socket::{MsgFlags, send};
use parking_lot::Mutex;
use section::api::working_copy::AnyRequest;
use section::base::disk;
use section::policy::rights::Rule;
use section::workcopy::IsCancelled;
use section::{Code, Error, Result};
use serde_json::to_vec;

use super::memory::{MemoryBudget, Reservation};
use super::protocol::{self, AGENT_SOCKET, FIRST_VERSION, HEARTBEAT, Message, SOCKET, VERSION};
use crate::cancellation;

pub(super) const MAX_CONNECTIONS: usize = 64;
/// This leaves room for the largest file that may be written in one request, however it is escaped.
const REQUEST_BYTES: usize = 64 << 20;
const READ_BYTES: u64 = 64 << 10;
/// A client that takes no part of its reply for this long is dropped.
const WRITE_LIMIT: Duration = Duration::from_secs(60);
/// Copy mode recurses to write a tree out, as deep as the longest path goes: 2,048 levels.
pub(crate) const STACK_BYTES: usize = 8 << 20;

/// What the daemon does for each message.
pub(crate) trait MessageHandler: Send + Sync + 'static {
    fn mapped_writes(&self) -> u64;
    /// Returns the request's `Result` as JSON.
    fn perform(&self, request: AnyRequest, is_cancelled: Arc<IsCancelled>) -> serde_json::Result<Vec<u8>>;
    fn follow_rights(&self);
    fn rescan(&self) -> Result<()>;
    /// Calls `reply` with the outcome of the last sync, and ends the process.
    fn stop(&self, reply: &dyn Fn(&Result<()>)) -> !;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SocketKind {
    Full,
    Agent,
}

pub(crate) struct Server {
    listener: UnixListener,
    kind: SocketKind,
    connections: Mutex<Vec<Weak<Connection>>>,
    memory: MemoryBudget,
}

struct Connection {
    stream: UnixStream,
    /// This is locked while a heartbeat is sent, so that none lands in the middle of a reply.
    awaits_reply: Mutex<bool>,
}

fn overloaded(what: &str) -> Error {
    Error::new(Code::MountBusy, format!("the working copy's daemon has too many {what}")).next("try again")
}

fn refusal(error: Error) -> serde_json::Result<Vec<u8>> {
    to_vec(&Err::<(), _>(error))
}

/// A client that does not read must not hold the sender up, and one that has left needs nothing.
fn send_without_waiting(stream: &UnixStream, bytes: &[u8]) {
    let _ = send(stream.as_raw_fd(), bytes, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
}

impl Connection {
    fn reply(&self, mut line: Vec<u8>) -> io::Result<()> {
        *self.awaits_reply.lock() = false;
        line.push(b'\n');
        (&self.stream).write_all(&line)
    }
}

impl Server {
    /// The caller owns the working copy, so any socket that is there already is a dead daemon's.
    pub(crate) fn bind(state_dir: &Path, kind: SocketKind) -> io::Result<Arc<Self>> {
        let name = if kind == SocketKind::Agent { AGENT_SOCKET } else { SOCKET };
        disk::if_exists(std::fs::remove_file(state_dir.join(name)))?;
        let listener = protocol::with_short_path(state_dir, name, |path| UnixListener::bind(path))?;
        Ok(Arc::new(Self { listener, kind, connections: Mutex::default(), memory: MemoryBudget::default() }))
    }

    /// Serves each connection on a thread of its own, for as long as the process lives.
    pub(crate) fn serve(self: &Arc<Self>, handler: &Arc<impl MessageHandler>) {
        for stream in self.listener.incoming() {
            if let Err(error) = stream.and_then(|stream| self.admit(stream, handler)) {
                // The process is out of descriptors or threads, and trying again at once would only spin.
                tracing::warn!("a connection cannot be served: {error}");
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }

    /// Tells each client that is waiting for a reply that the daemon is still at work.
    pub(crate) fn send_heartbeats(&self) {
        for connection in self.connections.lock().iter().filter_map(Weak::upgrade) {
            let awaits_reply = connection.awaits_reply.lock();
            if *awaits_reply {
                send_without_waiting(&connection.stream, HEARTBEAT);
            }
        }
    }

    fn admit(self: &Arc<Self>, stream: UnixStream, handler: &Arc<impl MessageHandler>) -> io::Result<()> {
        let mut connections = self.connections.lock();
        connections.retain(|connection| connection.strong_count() > 0);
        if connections.len() >= MAX_CONNECTIONS {
            let mut line = refusal(overloaded("connections"))?;
            line.push(b'\n');
            send_without_waiting(&stream, &line);
            return Ok(());
        }
        stream.set_write_timeout(Some(WRITE_LIMIT))?;
        let connection = Arc::new(Connection { stream, awaits_reply: Mutex::new(false) });
        connections.push(Arc::downgrade(&connection));
        let (server, handler) = (self.clone(), handler.clone());
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
            if let Err(error) = server.answer_all(&connection, &*handler) {
                tracing::debug!("a client was dropped: {error}");
            }
        })?;
        Ok(())
    }

    fn answer_all(&self, connection: &Arc<Connection>, handler: &impl MessageHandler) -> io::Result<()> {
        let mut reader = BufReader::new(&connection.stream);
        let mut client_version = FIRST_VERSION;
        loop {
            let mut memory = self.memory.reserve();
            let Some(message) = receive(&mut reader, connection, &mut memory)? else { return Ok(()) };
            // A stop gets no heartbeats, so that its client's wait has an end.
            *connection.awaits_reply.lock() = !matches!(message, Message::Stop);
            let reply = match message {
                _ if self.kind == SocketKind::Agent && !message.is_for_agents() => refusal(
                    Error::new(Code::GrantDenied, "a run may not ask this of its daemon")
                        .with("rule", Rule::OutsideRun)
                        .next("do it outside the run"),
                ),
                Message::Hello { version } => {
                    client_version = version;
                    to_vec(&Ok::<_, Error>(VERSION))
                }
                Message::CountMappedWrites => to_vec(&handler.mapped_writes()),
                Message::Request(_) if client_version != VERSION => refusal(
                    protocol::version_mismatch("the working copy's daemon", VERSION, client_version)
                        .next("start this program again, or detach the working copy and attach it again"),
                ),
                Message::Request(request) => perform(request, connection, handler, &mut memory),
                Message::FollowRights => {
                    handler.follow_rights();
                    to_vec(&())
                }
                Message::Rescan => to_vec(&handler.rescan()),
                Message::Stop => handler.stop(&|outcome| {
                    // A client that has left does not need the answer.
                    let _ = connection.reply(to_vec(outcome).unwrap_or_default());
                }),
            };
            connection.reply(reply?)?;
        }
    }
}

/// Returns `None` when the connection is to end, because the client has gone or has sent too much.
fn receive(
    reader: &mut impl BufRead,
    connection: &Connection,
    memory: &mut Reservation<'_>,
) -> io::Result<Option<Message>> {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") {
        if reader.by_ref().take(READ_BYTES).read_until(b'\n', &mut line)? == 0 || line.len() > REQUEST_BYTES {
            return Ok(None);
        }
        if !memory.resize(line.len()) {
            connection.reply(refusal(overloaded("large messages in hand"))?)?;
            return Ok(None);
        }
    }
    Ok(Some(serde_json::from_slice(&line)?))
}

fn perform(
    request: AnyRequest,
    connection: &Arc<Connection>,
    handler: &impl MessageHandler,
    memory: &mut Reservation<'_>,
) -> serde_json::Result<Vec<u8>> {
    // These replies tell of something that has been done, so they are sent even when the budget is full.
    let must_be_answered = matches!(
        request,
        AnyRequest::Commit(_)
            | AnyRequest::Propose(_)
            | AnyRequest::Resolve(_)
            | AnyRequest::Restore(_)
            | AnyRequest::Sync(_)
            | AnyRequest::SyncTo(_)
            | AnyRequest::TakeSnapshot(_)
            | AnyRequest::Expunge(_)
    );
    let connection = connection.clone();
    let reply = handler.perform(request, Arc::new(move || cancellation::is_cancelled_by_peer(&connection.stream)))?;
    if memory.resize(reply.len()) || must_be_answered {
        Ok(reply)
    } else {
        refusal(overloaded("large messages in hand"))
    }
}
