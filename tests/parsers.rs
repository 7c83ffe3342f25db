//! The fuzz targets, on seeded mutations of valid input. `scripts/soak fuzz` runs them under libFuzzer.

#[path = "../fuzz/targets.rs"]
mod targets;

use crate::support::*;

#[test]
fn damaged_input_is_refused_or_handled_and_never_panics() {
    let (w, mut rng) = (World::embedded_in("/dev/shm"), fastrand::Rng::with_seed(amount("SECTION_SEED", 1)));
    let subject = targets::Subject::new(&w.path(""));
    for (name, target) in targets::TARGETS {
        let seeds = subject.seeds(name);
        seeds.iter().for_each(|seed| target(&subject, seed));
        for _ in 0..500 {
            let mut input = rng.choice(&seeds).unwrap().clone();
            for _ in 0..rng.usize(1..3) {
                let (at, other) = (rng.usize(..input.len()), input[rng.usize(..input.len())]);
                match rng.u8(..4) {
                    0 => input[at] = rng.u8(..),
                    1 => input[at] = other,
                    2 => input.insert(at, other),
                    _ => _ = input.remove(at),
                }
            }
            target(&subject, &input);
        }
    }
}
