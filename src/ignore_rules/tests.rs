use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use super::*;

fn at_root(text: &[u8]) -> Result<Rules> {
    Rules::default().with(b"", ".gitignore", text)
}

#[test]
fn a_bom_and_crlf_change_nothing_and_inner_rules_win() {
    let rules = at_root(b"\xef\xbb\xbf*.out\r\n\r\n/build/ \r\n").unwrap();
    assert!(rules.ignores(b"a/r.out", false) && rules.ignores(b"build", true));
    assert!(!rules.ignores(b"build", false) && !rules.ignores(b"a/build", true));
    let inner = rules.with(b"a", ".gitignore", b"!/r.out").unwrap();
    assert!(!inner.ignores(b"a/r.out", false) && inner.ignores(b"a/b/r.out", false));
}

#[test]
fn braces_are_plain_characters() {
    let rules = at_root(b"{{slug}}/.env\n*.{js,map}\n").unwrap();
    assert!(rules.ignores(b"{{slug}}/.env", false) && rules.ignores(b"app.{js,map}", false));
    assert!(!rules.ignores(b"slug/.env", false) && !rules.ignores(b"app.js", false));
}

#[test]
fn two_stars_after_a_literal_start_cross_directories() {
    let rules = at_root(b"keys**/id\n\\#a**/b\n").unwrap();
    assert!(rules.ignores(b"keys-old/ssh/id", false) && rules.ignores(b"keys/id", false));
    assert!(rules.ignores(b"#a1/b", false) && !rules.ignores(b"#a1/2/b", false));
}

#[test]
fn a_file_that_is_not_lines_of_text_is_refused_by_name() {
    let cases: [(&[u8], &str); 6] = [
        (b"\xff\xfe.\0e\0n\0v\0", "UTF-16"),
        (b"\xfe\xff\0.\0e\0n\0v", "UTF-16"),
        (b".\0e\0n\0v\0", "NUL"),
        (b".env\r*.log\r", "line 1 has a carriage return"),
        (b"*.log\n# keys\r.env\r", "line 2 has a carriage return"),
        (b".env\r\r\n", "line 1 has a carriage return"),
    ];
    for (text, cause) in cases {
        let error = Rules::default().with(b"api", ".sectionignore", text).err().unwrap();
        assert_eq!(error.code(), Code::InvalidIgnoreFile);
        assert!(error.to_string().contains("`api/.sectionignore`") && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn the_rules_for_the_icon_files_of_macos_are_not_refused() {
    for text in [&b"Icon\r\r\n.env\n"[..], b"Icon[\r]\n.env\n"] {
        let rules = at_root(text).unwrap();
        assert!(rules.ignores(b"Icon\r", false) && rules.ignores(b".env", false) && !rules.ignores(b"Icon", false));
    }
}

#[test]
fn many_rules_work_up_to_their_limit() {
    let many = |count: usize| (0..count).map(|n| format!("d{n}/**/*.e{n}\n")).collect::<String>();
    let rules = at_root(many(limits::IGNORE_RULES).as_bytes()).unwrap();
    assert!(rules.ignores(b"d99999/a/b.e99999", false) && !rules.ignores(b"d99999/a/b.e99998", false));
    assert_eq!(at_root(many(limits::IGNORE_RULES + 1).as_bytes()).err().unwrap().code(), Code::LimitExceeded);
}

const NAMES: [&str; 20] = [
    "a",
    "b",
    "ab",
    "A",
    "a.js",
    "b.map",
    "{a}",
    "a,b",
    "[a]",
    "a b",
    "a ",
    " ",
    "!a",
    "#a",
    "$a",
    "*",
    "a\\b",
    "-",
    "é",
    "long-name.js",
];
const GLOBS: [&str; 28] = [
    "*",
    "*",
    "*",
    "**",
    "**",
    "***",
    "?",
    "??",
    "[ab]",
    "[!a]",
    "[^a]",
    "[a-c]",
    "[]a]",
    "[a-]",
    "[[:upper:]]",
    "[",
    "]",
    "\\",
    "\\*",
    "\\ ",
    "\\!",
    "\\#",
    "\\[",
    "{a,b}",
    "{",
    ".js",
    ".{js,map}",
    "\t",
];

fn random_rule(random: &mut fastrand::Rng) -> String {
    let mut rule = ["", "", "", "", "!", "!", "/", "!/"][random.usize(..8)].to_owned();
    for segment in 0..[1, 1, 1, 2, 2, 3][random.usize(..6)] {
        let pieces: String = (0..random.usize(1..3))
            .map(
                |_| if random.bool() { NAMES[random.usize(..NAMES.len())] } else { GLOBS[random.usize(..GLOBS.len())] },
            )
            .collect();
        // Releases of git differ on stars that follow other text, so those have a test of their own.
        let pieces = if pieces.contains("**") && pieces.contains(|c| c != '*') { "**".to_owned() } else { pieces };
        rule += if segment == 0 { "" } else { "/" };
        rule += &pieces;
    }
    rule + ["", "", "", "", "/", " ", "/ "][random.usize(..7)] + ["\n", "\n", "\r\n"][random.usize(..3)]
}

/// Makes a random tree with rule files at `dir`, and notes for each path whether a walk finds it ignored.
fn grow(random: &mut fastrand::Rng, root: &Path, dir: &str, rules: Rules, verdicts: &mut BTreeMap<String, bool>) {
    let text: String = (0..random.usize(..6)).map(|_| random_rule(random)).collect();
    fs::create_dir(root.join(dir)).unwrap();
    fs::write(root.join(dir).join(".gitignore"), &text).unwrap();
    let rules = rules.with(dir.as_bytes(), ".gitignore", text.as_bytes()).unwrap();
    for name in random.choose_multiple(NAMES, 7) {
        let (path, is_dir) = (format!("{dir}/{name}"), dir.matches('/').count() < 3 && random.usize(..4) == 0);
        let is_ignored = rules.ignores(path.as_bytes(), is_dir);
        if is_dir {
            grow(random, root, &path, if is_ignored { Rules::everything() } else { rules.clone() }, verdicts);
        }
        verdicts.insert(path, is_ignored);
    }
}

#[test]
fn random_rules_ignore_what_git_check_ignore_does() {
    let seed = std::env::var("SECTION_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut random, repository) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
    let (root, mut verdicts) = (repository.path(), BTreeMap::new());
    for case in 0..400 {
        grow(&mut random, root, &format!("case{case}"), Rules::default(), &mut verdicts);
    }
    fs::write(root.join("paths"), verdicts.keys().map(|path| format!("{path}\0")).collect::<String>()).unwrap();
    let script = "git init -q --template= && git -c core.excludesFile= check-ignore -z --stdin < paths";
    let said = Command::new("sh").args(["-c", script]).current_dir(root).output().unwrap();
    assert!(said.status.success(), "{}", said.stderr.as_bstr());
    let by_git: BTreeSet<&str> = said.stdout.to_str().unwrap().split_terminator('\0').collect();

    assert!(by_git.len() > verdicts.len() / 20 && by_git.len() < verdicts.len() / 2, "the cases are one-sided");
    for (path, is_ignored) in verdicts {
        let rule_files = || {
            let above = Path::new(&path).ancestors().skip(1);
            above.filter_map(|dir| fs::read_to_string(root.join(dir).join(".gitignore")).ok()).collect::<Vec<_>>()
        };
        assert_eq!(is_ignored, by_git.contains(path.as_str()), "{path:?}, under {:?} from the inside", rule_files());
    }
}

#[test]
fn entering_a_directory_reads_its_rule_files_unless_it_is_ignored() {
    let texts = |git: &'static str, section: &'static str| {
        move |name: &str| Ok(Some(if name == ".gitignore" { git } else { section }.as_bytes().to_vec()))
    };
    let root = Rules::default().enter(b"", texts("*.log\nbuild/\n", "!keep.log\n")).unwrap();
    assert!(root.ignores(b"a.log", false), "a rule of .gitignore counts");
    assert!(!root.ignores(b"keep.log", false), ".sectionignore has the last word");

    let build = root.enter(b"build", |name| panic!("the ignored directory's {name} was read")).unwrap();
    assert!(build.ignores(b"build/keep.log", false), "nothing comes back beneath an ignored directory");
    let unusable = root.enter(b"src", texts("", "\0")).err().map(|file| (file.name, file.error.code()));
    assert_eq!(unusable, Some((".sectionignore", Code::InvalidIgnoreFile)), "an unusable file is named");
}
