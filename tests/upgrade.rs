//! What a release stored opens, whole, in this one. `scripts/fixture` made each archive, and none ever changes.

use crate::support::*;

#[test]
fn a_home_in_version_1_of_every_format_opens() {
    let (w, archive) = (World::embedded(), concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/home-1.tar.gz"));
    // A home knows its own place, so it is put where it was made.
    let script = "mount --bind . /mnt; cd /mnt; export SECTION_HOME=/mnt/home; trap 'section fs detach work > log' EXIT
        section fs verify p > log; section fs verify --source home/sources/p > log; section --as helper fs attach p work > log
        cat work/docs/draft; wc -c < work/docs/large-draft; ls work; section log | cut -d' ' -f6-
        open=$(section proposal list p | grep -o 'prp_[0-9a-f]*'); section proposal merge p $open > log
        section fs sync work > log; section commit apply work -m later > log; section fs verify p > log
        section fs attach p old --at v1 > log; wc -c < old/large; readlink old/link; section fs detach old > log; ls home/sources/p/docs";
    std::fs::write(w.path("script"), script).unwrap();
    let expected = "unsaved\n300000\ndocs\nhelper  Merged\nowner  [v1] Import seed\n5000000\ndocs\ndraft\nlarge-draft\nmerged\nproposed\nreadme";
    assert_eq!(w.sh(&format!("tar xf {archive}; unshare -m bash -euo pipefail script")), expected);
}
