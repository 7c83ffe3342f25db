//! Places between two steps at which a test can have the process die. A release build has none.

use std::path::Path;

use nix::sys::signal::{Signal, raise};

/// Fires once, if a file of this name lies in the directory that `SECTION_FAILPOINTS` names. One that says `pause`
/// stops the process instead of killing it.
pub(crate) fn failpoint(name: &str) {
    let Some(dir) = cfg!(debug_assertions).then(|| std::env::var_os("SECTION_FAILPOINTS")).flatten() else { return };
    let (armed, fired) = (Path::new(&dir).join(name), Path::new(&dir).join("fired"));
    if let Ok(order) = std::fs::read(&armed)
        && std::fs::rename(&armed, &fired).is_ok()
    {
        let _ = std::fs::write(&fired, std::process::id().to_string());
        let _ = raise(if order.starts_with(b"pause") { Signal::SIGSTOP } else { Signal::SIGKILL });
    }
}
