//! Work on single files in a directory that is too large to list for one name.

use crate::support::*;

#[test]
fn files_are_read_changed_committed_and_synced_by_name() {
    let w = World::shared(
        "mkdir d; cd d; seq -f %040g 4000 | xargs touch; for name in a b c; do echo $name > $name; done; echo '*.log' > .gitignore",
    );
    w.sh("test ! -e B/d/new; grep b B/d/b; echo mine >> B/d/c; cd A/d; echo more >> a; echo new > new; touch x.log; rm b");
    assert_eq!(w.dirty("A"), ["update d/a", "delete d/b", "create d/new"]);
    w.kill_daemon("A");
    w.sh("section commit apply A -m some; section fs sync B; test ! -e B/d/b");
    assert_eq!(w.sh("cd B/d; cat a new c"), "a\nmore\nnew\nc\nmine");
    // A directory's link count is 1 until it has been loaded.
    assert_eq!(w.sh("stat --cached=never -c %h A/d B/d"), "1\n1");
    w.sh("section commit apply B -m mine; section fs sync A; rm A/d/x.log");
    w.fails("rmdir B/d");
    w.assert_same("A", SOURCE);
    w.assert_same("B", SOURCE);
}
