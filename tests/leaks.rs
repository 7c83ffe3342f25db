//! Outside its read scope, an agent learns that commits happened and no more.

use crate::support::*;

#[test]
fn no_output_and_no_file_of_a_scoped_agent_holds_anything_from_outside() {
    let w = World::embedded();
    w.sh("printf '[control_service]\\npath=\"control\"\\n[control_service.source_profiles.local]\\nprovider=\"fs\"\\noptions={root=\"sources\"}' > team.toml");
    let (alice, bob) =
        ("export SECTION_CONFIG=$PWD/team.toml;", "export SECTION_CONFIG=$PWD/team.toml SECTION_HOME=$PWD/bob;");
    w.sh(&format!("{bob} section agent login bob"));
    w.sh(&format!(
        "{alice} mkdir -p seed/docs seed/MARKdir; echo hi > seed/docs/a.md; yes MARKbody | head -c 77773 > seed/MARKdir/MARKname || true
         cp seed/MARKdir/MARKname seed/docs/MARKbeside.txt; ln -s MARKtarget seed/link; echo MARKrule > seed/.gitignore
         for name in alice carol; do section agent login $name; done; section fs create p --from seed; section fs attach p A
         section fs grant p bob --role writer --scope '**/*.md'; section fs grant p carol --role writer --scope MARKdir/
         section team create p t; section fs grant p @t --role reader --scope MARKdir/; section room set p r carol bob"
    ));
    w.sh(&format!("{bob} section fs attach p B; ls -lR B"));
    w.sh(&format!(
        "{alice} section --as carol fs attach p C; echo MARKmore >> C/MARKdir/MARKname; section commit apply C -m MARKsummary
         echo both >> A/docs/a.md; touch A/MARKmixed; section commit apply A -m MARKmixedsummary --sync; section tag p v1
         echo MARKdrift > sources/p/MARKdrift; section fs drift p --discard; echo MARKdrift > sources/p/docs/MARKdrift
         mount --bind -o ro sources/p/MARKdir sources/p/MARKdir; touch A/MARKdir/MARKfailed; section commit apply A -m MARKfailing || true"
    ));
    let hashes = w.sh("sha256sum seed/MARKdir/MARKname A/MARKdir/MARKname | cut -c-16; grep -h -A1 root_tree sources/p/.section/agentfs/commits/* | grep -o '[0-9a-f]\\{16\\}'");

    let commands = [
        "fs list",
        "fs status",
        "fs sync",
        "commit status",
        "commit apply -m mine --sync",
        "commit repair p",
        "fs events p",
        "watch --agentfs --once",
        "log",
        "log docs",
        "log --agent carol",
        "show HEAD",
        "show v1",
        "show HEAD~2",
        "show HEAD~3",
        "diff",
        "diff HEAD~3 HEAD",
        "diff HEAD~3 --stat",
        "revert v1",
        "restore . --from HEAD~3",
        "fs drift",
        "fs drift --discard",
        "fs grants p",
        "fs audit p",
        "fs explain p bob read",
        "fs explain p carol read",
        "team list p",
        "room status p r",
        "room list p",
        "fs attach p ../V --at v1",
        "fs export ../out",
    ];
    let mut said = String::new();
    for repaired in [false, true] {
        for command in commands {
            for format in ["", "--json"] {
                said += &all_text(&w.run(&format!("{bob} cd B; date +%N > docs/mine.md; section {command} {format}")));
            }
        }
        if !repaired {
            w.sh(&format!("{alice} umount sources/p/MARKdir; section commit repair p"));
        }
    }
    said += &w.sh(&format!("{bob} ls -laR B V out; grep -r '' B V out B/.section/root.json; section fs detach B; section fs detach V; grep -ra '' bob | strings"));
    assert!(
        said.contains("docs/a.md")
            && said.contains("commit.accepted")
            && said.contains("materialization_failed")
            && said.contains("+both")
    );
    for secret in hashes.lines().chain(["MARK", " 77773", ":77773"]) {
        let leaks: Vec<&str> = said.lines().filter(|line| line.contains(secret)).collect();
        assert!(leaks.is_empty(), "`{secret}` leaked: {leaks:#?}");
    }
}

#[test]
fn a_hidden_path_answers_like_one_that_is_not_there() {
    let w = World::with_fs("mkdir docs; touch docs/a here");
    w.sh("section fs grant p bob --role writer --scope docs; section --as bob fs attach p B");
    for probe in [
        "stat PATH",
        "section log PATH",
        "section restore PATH",
        "section fs explain p bob read PATH",
        "touch PATH; section commit apply -m x; rm PATH",
    ] {
        let answer =
            |path| all_text(&w.run(&format!("set +e; cd B; {}", probe.replace("PATH", path)))).replace(path, "PATH");
        assert_eq!(answer("here"), answer("gone"), "{probe}");
    }
}
