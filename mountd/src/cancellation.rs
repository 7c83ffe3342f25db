//! Cancelling a request, whether a daemon performs it or this process does.
//!
//! A client cancels by closing its sending side of the socket, so one that dies has cancelled too.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use section::workcopy::IsCancelled;

/// Lets another thread cancel what a [`Handle`](crate::Handle) is doing. Clones share their state.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    is_cancelled: bool,
    socket: Option<UnixStream>,
}

impl Cancellation {
    pub fn cancel(&self) {
        let mut state = self.0.lock();
        state.is_cancelled = true;
        if let Some(socket) = state.socket.take() {
            // If this fails, the daemon has gone, and the request with it.
            let _ = socket.shutdown(Shutdown::Write);
        }
    }

    pub(crate) fn pass_on_to(&self, socket: &UnixStream) -> io::Result<()> {
        let mut state = self.0.lock();
        if state.is_cancelled {
            return socket.shutdown(Shutdown::Write);
        }
        state.socket = Some(socket.try_clone()?);
        Ok(())
    }

    pub(crate) fn as_check(&self) -> Arc<IsCancelled> {
        let state = self.0.clone();
        Arc::new(move || state.lock().is_cancelled)
    }
}

/// This is the daemon's side. It returns whether the client on `socket` has cancelled.
pub(crate) fn is_cancelled_by_peer(socket: &UnixStream) -> bool {
    let closed_its_side = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
    poll(&mut [PollFd::new(socket.as_fd(), closed_its_side)], PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
}
