//! The package, and the manual that is generated from the code.

use crate::support::*;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[test]
fn the_package_does_the_main_job_outside_the_checkout() {
    let w = World::embedded();
    w.sh(&format!("{CHECKOUT}/scripts/package --binaries $(dirname {BINARY}) $PWD; dpkg-deb -x section_*.deb root"));
    w.sh("cd root/usr; ls lib/systemd/system/sectiond.service share/man/man1/{section-fs-attach,sectiond-serve}.1.gz share/zsh/vendor-completions/_section
          . share/bash-completion/completions/section; complete -p section");
    let job = "mkdir app; cd app; section init; section run --commit -- touch made; sectiond --version; ls";
    assert!(w.sh(&format!("export PATH=$PWD/root/usr/bin:/usr/bin:/bin; {job}")).ends_with("\nmade"));
}

#[test]
fn the_package_is_installed_upgraded_removed_and_purged_under_systemd() {
    let w = World::embedded();
    w.sh(&format!("{CHECKOUT}/scripts/package --binaries $(dirname {BINARY}) $PWD; mv section_*.deb old.deb"));
    w.sh("dpkg-deb -R old.deb new; sed -i 's/^Version: .*/&+next/' new/DEBIAN/control
          sed -i 's/^Description=.*/Description=Upgraded/' new/usr/lib/systemd/system/sectiond.service
          dpkg-deb -Znone -b new new.deb");
    w.sh(&format!(
        "cp {CHECKOUT}/tests/support/{{machine,package_life}}.sh .
         unshare --mount bash -euo pipefail -c '. ./machine.sh; boot_machine; on_machine bash /mnt/package_life.sh'"
    ));
}

#[test]
fn the_reference_is_what_the_code_says() {
    let w = World::embedded();
    w.sh(&format!("{CHECKOUT}/scripts/reference $(dirname {BINARY}) | diff - {CHECKOUT}/docs/reference.md"));
    assert!(w.sh("section runs diff --help").ends_with("Examples:\n  section runs diff fix"));
    assert!(w.sh("section completions fish").contains("attach"));
}
