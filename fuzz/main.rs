//! The entry for cargo-fuzz. `SECTION_FUZZ` names the target, and `SECTION_FUZZ_DIR` a scratch directory with a `corpus`.

#![no_main]

mod targets;

use std::path::PathBuf;
use std::sync::LazyLock;

use targets::{Subject, TARGETS, Target};

static CHOSEN: LazyLock<(Subject, Target)> = LazyLock::new(|| {
    let [name, dir] = ["SECTION_FUZZ", "SECTION_FUZZ_DIR"].map(|variable| std::env::var(variable).expect(variable));
    let (_, target) = TARGETS.into_iter().find(|(known, _)| *known == name).expect("a known target");
    let (dir, subject) = (PathBuf::from(&dir), Subject::new(dir.as_ref()));
    for (number, seed) in subject.seeds(&name).iter().enumerate() {
        std::fs::write(dir.join(format!("corpus/seed-{number}")), seed).expect("the corpus can be written");
    }
    (subject, target)
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&CHOSEN); }, |input: &[u8]| (CHOSEN.1)(&CHOSEN.0, input));
