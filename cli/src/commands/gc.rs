//! `section fs gc`.

use indicatif::DecimalBytes;
use section::api::Collect;
use section::base::ids::ProposalId;
use section::{Result, staging};
use serde_json::json;

use crate::app::App;

pub(crate) fn run(app: &App, fs: &str) -> Result<()> {
    let target = app.target(fs)?;
    let spare = app.mounts.iter().filter_map(|copy| copy.at).map(|at| ProposalId(at.0)).collect();
    let mut freed = target.client.call(Collect { fs: target.fs, spare })?;
    // A service cannot reach this machine's.
    freed.staging = freed.staging + staging::sweep(app.home.dir(), target.fs, |_| true)?;
    let kinds = [
        ("staging", freed.staging),
        ("abandoned uploads", freed.uploads),
        ("closed proposals and dropped snapshots", freed.proposals),
        ("repacking", freed.repacked),
        ("cache", freed.cache),
    ];
    let bytes: u64 = kinds.iter().map(|(_, it)| it.bytes).sum();
    app.out.print(&json!({ "freed_bytes": bytes, "freed": freed }), |text| {
        text.line(format_args!("Freed {}.", DecimalBytes(bytes)));
        for (kind, it) in kinds.iter().filter(|(_, it)| it.bytes > 0) {
            text.line(format_args!("  {kind}: {}", DecimalBytes(it.bytes)));
        }
    })
}
