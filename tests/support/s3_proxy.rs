//! An HTTP proxy on loopback in front of MinIO, which can slow a link down, and hold, answer or alter a request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use super::service::server_setting;

pub struct Request {
    pub method: String,
    pub target: String,
    /// In lower case, but for their values.
    headers: Vec<(String, String)>,
    body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub fn remove_header(&mut self, name: &str) {
        self.headers.retain(|(known, _)| known != name);
    }

    pub fn ends_upload(&self) -> bool {
        self.method == "POST" && self.target.contains("uploadId=")
    }

    /// Sends it to MinIO, and gives the whole response.
    pub fn forward(&self) -> Vec<u8> {
        let server = server_setting("RCLONE_CONFIG_MINIO_ENDPOINT");
        let mut server = TcpStream::connect(server.trim_start_matches("http://")).unwrap();
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("{} {} HTTP/1.1\r\n{headers}connection: close\r\n\r\n", self.method, self.target);
        // MinIO may refuse a request and hang up before it has read the body.
        let _ = server.write_all(&[head.as_bytes(), &self.body].concat());
        let mut response = Vec::new();
        let _ = server.read_to_end(&mut response);
        response
    }
}

pub fn response(status: &str, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes()
}

type Handler = Arc<dyn Fn(Request) -> Vec<u8> + Send + Sync>;

struct Shared {
    handler: RwLock<Handler>,
    /// What all uploads together may send in a second. Zero means no limit.
    upload_rate: AtomicU64,
    link_is_free_at: Mutex<Instant>,
}

pub struct S3Proxy {
    pub endpoint: String,
    shared: Arc<Shared>,
}

impl S3Proxy {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(Shared {
            handler: RwLock::new(Arc::new(|request: Request| request.forward())),
            upload_rate: AtomicU64::new(0),
            link_is_free_at: Mutex::new(Instant::now()),
        });
        let proxy = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), shared: shared.clone() };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                std::thread::spawn(move || shared.serve(&client));
            }
        });
        proxy
    }

    pub fn handle(&self, handler: impl Fn(Request) -> Vec<u8> + Send + Sync + 'static) {
        *self.shared.handler.write().unwrap() = Arc::new(handler);
    }

    pub fn limit_uploads(&self, bytes_a_second: u64) {
        self.shared.upload_rate.store(bytes_a_second, Ordering::SeqCst);
    }
}

impl Shared {
    fn serve(&self, mut client: &TcpStream) -> Option<()> {
        let mut input = BufReader::new(client);
        let lines: Vec<String> = input.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let (mut words, headers) = (lines.first()?.split(' '), lines[1..].iter().filter_map(|it| it.split_once(": ")));
        let mut request = Request {
            method: words.next()?.to_owned(),
            target: words.next()?.to_owned(),
            headers: headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect(),
            body: Vec::new(),
        };
        let mut body = vec![0; request.header("content-length").map_or(0, |length| length.parse().unwrap())];
        for piece in body.chunks_mut(16 << 10) {
            input.read_exact(piece).ok()?;
            self.use_link(piece.len());
        }
        request.body = body;
        let handler = self.handler.read().unwrap().clone();
        client.write_all(&handler(request)).ok()
    }

    fn use_link(&self, bytes: usize) {
        let rate = self.upload_rate.load(Ordering::SeqCst);
        if rate > 0 {
            let mut free_at = self.link_is_free_at.lock().unwrap();
            *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / rate as f64);
            let wait = free_at.saturating_duration_since(Instant::now());
            drop(free_at);
            std::thread::sleep(wait);
        }
    }
}
