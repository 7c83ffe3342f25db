//! The model's random operations on two mounts and a plain directory.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::model::{self, Directory, System, Tree};
use crate::support::*;

const COPIES: [&str; 3] = ["A", "B", "C"];

struct Mounts {
    world: World,
    copies: [Directory; 3],
    backing_dir: Directory,
}

impl System for Mounts {
    fn copy(&self, who: usize) -> &dyn Tree {
        &self.copies[who]
    }

    fn backing_dir(&self) -> &dyn Tree {
        &self.backing_dir
    }

    fn sync(&self, who: usize) -> BTreeSet<String> {
        BTreeSet::from_iter(field(&self.world.json(&format!("section fs sync {}", COPIES[who]))["conflicts"], "path"))
    }

    fn resolve(&self, who: usize, path: &str, take: &str) {
        self.world.sh(&format!("section fs resolve {}/{path} --take {take}", COPIES[who]));
    }

    fn commit(&self, who: usize) -> Result<(), String> {
        let output = self.world.run(&format!("section commit apply {} -m step --sync --json", COPIES[who]));
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        answer["error"]["code"].as_str().map_or(Ok(()), |code| Err(code.to_owned()))
    }

    fn status(&self, who: usize) -> Vec<(String, bool)> {
        let paths = self.world.json(&format!("section commit status {}", COPIES[who]))["paths"].take();
        field(&paths, "path").into_iter().zip(field(&paths, "kind").iter().map(|kind| kind == "file")).collect()
    }

    fn crash_and_recover(&mut self, who: usize) {
        self.world.kill_daemon(COPIES[who]);
        self.status(who);
    }

    fn detach_and_attach(&mut self, who: usize) {
        let (dir, agent) = (COPIES[who], ["alice", "bob", "carol"][who]);
        self.world.sh(&format!("section fs detach {dir}; section --as {agent} fs attach p {dir}"));
    }

    fn adopt_drift(&self) {
        self.world.sh("section fs drift p --adopt -m outside");
    }

    fn discard_drift(&self) {
        self.world.sh("section fs drift p --discard");
    }
}

#[test]
fn no_edit_is_ever_lost() {
    for seed in model::seeds(6) {
        let world = World::shared(":");
        world.sh("section fs grant p carol --role writer; section --as carol fs attach p C --mode copy");
        let (copies, backing_dir) = (COPIES.map(|dir| Directory(world.path(dir))), Directory(world.path(SOURCE)));
        let world = model::run(Mounts { world, copies, backing_dir }, seed).world;
        for dir in COPIES {
            world.assert_same(dir, SOURCE);
        }
    }
}
