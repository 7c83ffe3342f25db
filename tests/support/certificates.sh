# shellcheck shell=bash
# Makes NAME.crt and NAME.key in the current directory, for each kind of certificate that tests/postgres.rs tries.

# Usage: issue NAME ISSUER COMMON_NAME [EXTENSION...]. With no extension the certificate is of X.509 version 1.
issue() {
    local name=$1 signer=(-cert "$2.crt" -keyfile "$2.key") extensions=()
    [ "$1" != "$2" ] || signer=(-selfsign -keyfile "$1.key")
    if [ $# -gt 3 ]; then
        printf '%s\n' "${@:4}" > extensions
        extensions=(-extfile extensions)
    fi
    [ -e "$name.key" ] || openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$name.key"
    openssl req -new -key "$name.key" -subj "/CN=$3" -out request
    openssl ca -config ca.conf -batch -notext "${signer[@]}" "${extensions[@]}" -in request -out "$name.crt" \
        -startdate 20200101000000Z -enddate "${expires:-20990101000000Z}"
}

: > index
echo 01 | tee serial > crlnumber
printf '%s\n' '[ca]' 'default_ca = test' '[test]' 'database = index' 'serial = serial' 'crlnumber = crlnumber' \
    'new_certs_dir = .' 'default_md = sha256' 'default_crl_days = 30' 'unique_subject = no' 'policy = any' \
    '[any]' 'commonName = supplied' > ca.conf

authority=basicConstraints=critical,CA:TRUE
names=subjectAltName=DNS:localhost,IP:127.0.0.1
past=20210101000000Z
openssl genpkey -quiet -algorithm RSA -out self_signed.key
issue self_signed self_signed localhost $authority
issue root root root $authority
# It has the real root's name, but another key.
issue impostor impostor root $authority
issue signed root unused $names
issue version_1 root localhost
issue other_name root localhost subjectAltName=DNS:db.invalid
expires=$past issue expired root unused $names
expires=$past issue expired_version_1 root localhost
expires=$past issue expired_root expired_root expired $authority
issue of_expired_root expired_root unused $names
issue limited limited limited $authority 'nameConstraints=permitted;DNS:allowed.invalid'
issue off_limits limited db.invalid basicConstraints=CA:FALSE
issue intermediate root intermediate $authority
issue chained intermediate unused $names
cat intermediate.crt >> chained.crt
issue no_authority no_authority localhost basicConstraints=CA:FALSE
issue of_no_authority no_authority unused $names
issue of_a_server signed unused $names
cat signed.crt >> of_a_server.crt
issue unmarked unmarked localhost $names
issue of_unmarked unmarked unused $names
issue may_not_sign root may_not_sign $authority keyUsage=digitalSignature
issue of_may_not_sign may_not_sign unused $names
cat may_not_sign.crt >> of_may_not_sign.crt
issue short short short $authority,pathlen:0
issue too_far short too_far $authority
issue of_too_far too_far unused $names
cat too_far.crt >> of_too_far.crt
issue for_clients for_clients localhost $authority extendedKeyUsage=clientAuth
issue of_for_clients for_clients unused $names
issue address_as_name root 127.0.0.1
cat /etc/ssl/certs/ca-certificates.crt root.crt > bundle.crt
issue client root by_certificate

revocation_list() { openssl ca -config ca.conf -cert root.crt -keyfile root.key "$@"; }
revocation_list -gencrl -crl_lastupdate $past -out empty.crl
revocation_list -revoke signed.crt
revocation_list -revoke version_1.crt
revocation_list -gencrl -out revoked.crl
cat empty.crl revoked.crl > old_and_new.crl
mkdir revoked
cp revoked.crl revoked
openssl rehash revoked
