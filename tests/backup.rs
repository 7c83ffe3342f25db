//! The backup and restore commands of `docs/operating.md`, taken from the page and run as they stand.

use std::fs;

use crate::support::service::{Service, bucket_profile, server_setting};
use crate::support::*;

/// The command that follows the comment `# {label}` under the heading.
fn documented(heading: &str, label: &str) -> String {
    let page = include_str!("../docs/operating.md");
    let (_, section) = page.split_once(&format!("\n### {heading}\n")).unwrap();
    let (_, block) = section.split_once("```sh\n").unwrap();
    let (block, _) = block.split_once("```").unwrap();
    let paragraph = block.split("\n\n").find(|paragraph| paragraph.starts_with(&format!("# {label}")));
    format!("{}\n", paragraph.unwrap())
}

/// Backs up a running service, loses all that it had by running `lose`, and restores it.
fn restore_after_a_disaster(w: World, store: &str, source: &str, variables: &str, lose: &str) {
    let service = Service::start(&w, "127.0.0.1:0", &[]);
    w.point_at("home", &service.addr);
    let w = w.seeded("echo 1 > f; echo 2 > tool; chmod +x tool; ln -s f link; seq 900000 > big").attached();
    w.sh("echo 3 > A/f; section commit apply A -m saved");
    w.sh("section fs grant p carol --role reader --scope tool; section --as carol fs attach p scoped; cat scoped/tool");
    let (log, audit) = (w.sh("cd A; section log"), w.sh("section fs audit p"));
    assert!(audit.contains("tool"), "{audit}");

    let variables = format!("data=$PWD/service backup=$PWD/backups/today {variables}\n");
    w.sh(&(variables.clone() + &["First", store, source].map(|label| documented("Backing up", label)).concat()));
    let addr = service.addr.clone();
    drop(service);
    w.sh(&format!("{variables} rm -r service; mkdir service; {lose}"));
    w.sh(&(variables + &[store, source].map(|label| documented("Restoring", label)).concat()));

    let _service = Service::start(&w, &addr, &[]);
    assert_eq!((w.sh("cd A; section log"), w.sh("section fs audit p")), (log, audit));
    w.sh("section commit repair p; section fs verify p; section fs drift p; section --as bob fs attach p C");
    w.assert_same("A", "C");
    w.sh("echo 4 > C/f; echo 5 > C/tool; section commit apply C -m further; section fs verify p; section fs sync A");
    assert_eq!(w.read("A/f"), "4\n");
}

#[test]
fn sqlite_and_a_directory_are_restored_whole() {
    let mut w = World::embedded();
    // This is the package's configuration, in another place.
    let config = include_str!("../packaging/sectiond.toml").replace("/var/lib/section", "service");
    fs::write(w.path("service.toml"), config.replace("creators = []", "creators = ['*']")).unwrap();
    w.database = Some(String::new());
    restore_after_a_disaster(w, "SQLite", "A directory", "", ":");
}

#[test]
fn postgresql_and_a_bucket_are_restored_whole() {
    let mut w = World::embedded();
    let (server, name) = (server_setting("SECTION_TEST_POSTGRES"), w.name());
    let database = format!("{server}?dbname={name}");
    let create = format!("psql {server} -c 'CREATE DATABASE {name}'");
    w.sh(&create);
    let profile = bucket_profile(&w, None);
    let config =
        format!("[control_service]\ndatabase = '{database}'\n[control_service.source_profiles.local]\n{profile}");
    fs::write(w.path("service.toml"), config).unwrap();
    let variables = format!("database='{database}' bucket=minio:section/{name} copy=minio:section/{name}_copy");
    let lose = format!("psql {server} -c 'DROP DATABASE {name} WITH (FORCE)'; {create}; rclone purge $bucket");
    w.database = Some(database);
    restore_after_a_disaster(w, "PostgreSQL", "A bucket", &variables, &lose);
}
