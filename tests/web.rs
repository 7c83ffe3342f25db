//! `section web`, by hand-made requests and in Chromium.

use crate::support::service::server_setting;
use crate::support::*;

/// Leaves the link in `$url`.
fn launch(who: &str) -> String {
    format!("section --as {who} web p > link & until url=$(grep ^http link); do sleep 0.05; done")
}

#[test]
fn the_console_answers_only_its_own_page_with_this_launchs_token() {
    let w = World::reviewed("mkdir docs; echo SECRET > top; touch docs/d");
    let said = w.sh(&format!(
        r#"section fs grant p dave --role reader --scope 'docs/**' > /dev/null; {}; base=${{url%/*}}; key="Authorization: Bearer ${{url#*=}}"
        status() {{ curl -s --noproxy '*' -o answer -w '%{{http_code}} ' "$@"; cat answer >> answers; }}
        ask() {{ status "$base/api" -d '{{"ask": "overview"}}' "$@"; }}
        status "$url"; status "$base/"; status "$base/?token=0"; status "$url" -H 'Host: evil.example'; echo
        ask -H "$key" -H "Origin: $base"; ask; ask -H "$key"0; ask -H "$key" -H 'Host: evil.example'
        for origin in http://evil.example http://127.0.0.1:1 null; do ask -H "$key" -H "Origin: $origin"; done; echo
        for path in docs/d top ../x; do status "$base/api" -H "$key" -d '{{"ask": "browse", "commit": "HEAD", "skip": 0, "path": "'$path'"}}'; done
        echo; echo "${{base%:*}}"; grep -c SECRET answers || :"#,
        launch("dave")
    ));
    assert_eq!(said, "200 401 401 403 \n200 401 401 403 403 403 403 \n200 404 400 \nhttp://127.0.0.1\n0");
}

#[test]
fn in_a_browser_a_proposal_arrives_live_and_is_merged_with_its_markup_as_text() {
    let w = World::reviewed("seq 9 > a");
    let (python, driver) =
        (server_setting("SECTION_TEST_PYTHON"), concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/support/browser.py"));
    w.sh(&format!("{}; {python} {driver} $url", launch("alice")));
    assert_eq!(w.listing(SOURCE), "<img src=x onerror=alert(1)> a from-run");
}
