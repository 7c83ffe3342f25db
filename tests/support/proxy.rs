//! A TCP proxy on loopback, which stands in for a load balancer or a bad network.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

#[derive(Default)]
pub struct Faults {
    /// Hang up in place of the next answer to a commit.
    pub lose_next_commit_reply: AtomicBool,
    /// Hang up on everyone.
    pub down: AtomicBool,
    /// Let every conditional write succeed, like a server that ignores conditions.
    pub ignore_conditions: AtomicBool,
    /// Turn this share of the successes into a 503, although the server has done the work.
    pub refuse_one_in: AtomicU64,
    /// Take requests, and pass none on.
    pub silent: AtomicBool,
    /// This counts what clients have sent.
    pub bytes_sent: AtomicU64,
    answers: AtomicU64,
}

pub struct Proxy {
    pub addr: String,
    pub faults: Arc<Faults>,
}

fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

/// `pass` may veto each piece, which ends the connection.
fn relay(mut from: TcpStream, mut to: TcpStream, mut pass: impl FnMut(&[u8]) -> Option<Vec<u8>> + Send + 'static) {
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            if pass(&buffer[..len]).is_none_or(|bytes| to.write_all(&bytes).is_err()) {
                break;
            }
        }
        let _ = (to.shutdown(Shutdown::Both), from.shutdown(Shutdown::Both));
    });
}

impl Proxy {
    /// Each connection goes to the first of `servers` that takes it.
    pub fn to(servers: &[&str]) -> Self {
        let (listener, faults) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Faults>::default());
        let proxy = Self { addr: listener.local_addr().unwrap().to_string(), faults: faults.clone() };
        let servers: Vec<String> =
            servers.iter().map(|server| server.trim_start_matches("http://").to_owned()).collect();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(server) = servers.iter().find_map(|server| TcpStream::connect(server).ok()) else { continue };
                [&client, &server].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
                let (doomed, up, down) = (Arc::new(AtomicBool::new(false)), faults.clone(), faults.clone());
                let doom = doomed.clone();
                relay(client.try_clone().unwrap(), server.try_clone().unwrap(), move |bytes| {
                    up.bytes_sent.fetch_add(bytes.len() as u64, Ordering::SeqCst);
                    if holds(bytes, "POST /v1/commit") && up.lose_next_commit_reply.swap(false, Ordering::SeqCst) {
                        doom.store(true, Ordering::SeqCst);
                    }
                    (!up.down.load(Ordering::SeqCst))
                        .then(|| if up.silent.load(Ordering::SeqCst) { Vec::new() } else { bytes.to_vec() })
                });
                relay(server, client, move |bytes| {
                    let share = down.refuse_one_in.load(Ordering::SeqCst);
                    if share > 0
                        && bytes.starts_with(b"HTTP/1.1 20")
                        && down.answers.fetch_add(1, Ordering::SeqCst).is_multiple_of(share)
                    {
                        doomed.store(true, Ordering::SeqCst);
                        return Some(
                            b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: 0\r\n\r\n".to_vec(),
                        );
                    }
                    // The headers are signed, so it is the refusal that is turned into a success.
                    let agreed = down.ignore_conditions.load(Ordering::SeqCst) && bytes.starts_with(b"HTTP/1.1 412");
                    let bytes = if agreed {
                        [b"HTTP/1.1 200 OK\r\nETag: \"0\"\r\nX-Was: ", bytes].concat()
                    } else {
                        bytes.to_vec()
                    };
                    (!doomed.load(Ordering::SeqCst)).then_some(bytes)
                });
            }
        });
        proxy
    }
}
