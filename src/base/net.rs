//! The one async runtime of a process, started when something first needs the network.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

#[allow(clippy::expect_used, reason = "it fails only when the process can start no thread")]
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds with only a C compiler")]
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    // This fails only if a provider is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
    let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().min(8));
    Builder::new_multi_thread().worker_threads(threads).enable_all().build().expect("the async runtime starts")
});

/// Starts the runtime if need be, and readies TLS.
pub fn runtime() -> &'static Runtime {
    &RUNTIME
}

/// Blocks on `work`. This is for plain threads and blocking tasks, never for async code.
pub fn wait<T>(work: impl Future<Output = T>) -> T {
    runtime().handle().block_on(work)
}

/// Describes an error with the causes behind it, which network libraries keep out of their own message.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        if !text.contains(&cause.to_string()) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
