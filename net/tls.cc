#include "net/tls.h"

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>
#include <utility>

#include "common/error.h"
#include "net/openssl.h"

namespace hvd {
namespace {

constexpr const char* kCipherSuite = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherSuiteCode{0x13, 0x01};
constexpr std::string_view kPreSharedKeyName = "hvd";

}  // namespace

class Tls::State {
 public:
  State(Role role, Credentials credentials)
      : credentials_(std::move(credentials)), ssl_(::SSL_new(context()), ::SSL_free) {
    SSL* const ssl = ssl_.get();
    require_of_openssl(ssl != nullptr, "set up a connection");
    ::SSL_set_bio(ssl, ::BIO_new(::BIO_s_mem()), ::BIO_new(::BIO_s_mem()));
    require_of_openssl(::SSL_get_rbio(ssl) != nullptr && ::SSL_get_wbio(ssl) != nullptr &&
                           SSL_set_app_data(ssl, this) == 1,
                       "set up a connection");
    if (const auto* keys = std::get_if<PinnedKeys>(&credentials_)) {
      require_of_openssl(::SSL_use_certificate(ssl, keys->own.make_certificate().get()) == 1 &&
                             ::SSL_use_PrivateKey(ssl, keys->own.native_handle()) == 1,
                         "use our key");
    } else {
      ::SSL_set_psk_use_session_callback(ssl, offer_pre_shared_key);
      ::SSL_set_psk_find_session_callback(ssl, find_pre_shared_key);
      // A server that has no certificate can finish a handshake only with the pre-shared key.
      if (role == Role::kServer) ::SSL_set_verify(ssl, SSL_VERIFY_NONE, nullptr);
    }
    role == Role::kClient ? ::SSL_set_connect_state(ssl) : ::SSL_set_accept_state(ssl);
    if (role == Role::kClient) receive("");
  }

  std::string receive(std::string_view bytes) {
    ::ERR_clear_error();
    std::size_t count = 0;
    require_of_openssl(bytes.empty() || ::BIO_write_ex(::SSL_get_rbio(ssl_.get()), bytes.data(),
                                                       bytes.size(), &count) == 1,
                       "buffer its input");
    if (!is_established_) {
      if (!has_succeeded(::SSL_do_handshake(ssl_.get()))) return "";
      is_established_ = true;
      send(std::exchange(held_back_, {}));
    }
    std::string text;
    std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> record;
    while (has_succeeded(::SSL_read_ex(ssl_.get(), record.data(), record.size(), &count))) {
      text.append(record.data(), count);
    }
    return text;
  }

  void send(std::string_view text) {
    if (!is_established_) {
      held_back_ += text;
    } else if (!text.empty()) {
      std::size_t count = 0;
      require_of_openssl(::SSL_write_ex(ssl_.get(), text.data(), text.size(), &count) == 1,
                         "encrypt");
    }
  }

  std::string take_output() {
    BIO* const output = ::SSL_get_wbio(ssl_.get());
    std::string bytes(::BIO_ctrl_pending(output), '\0');
    std::size_t count = 0;
    if (!bytes.empty()) ::BIO_read_ex(output, bytes.data(), bytes.size(), &count);
    return bytes;
  }

  bool is_established() const { return is_established_; }

 private:
  // A context takes milliseconds to make, so all connections share one, from the first that needs
  // it. It is never freed, since a thread may use it while the process exits.
  static SSL_CTX* context() {
    static SSL_CTX* const shared = [] {
      start_openssl();
      SSL_CTX* const it = ::SSL_CTX_new(::TLS_method());
      // A host in FIPS mode may lack X25519.
      require_of_openssl(it != nullptr && SSL_CTX_set_min_proto_version(it, TLS1_3_VERSION) == 1 &&
                             SSL_CTX_set_max_proto_version(it, TLS1_3_VERSION) == 1 &&
                             ::SSL_CTX_set_ciphersuites(it, kCipherSuite) == 1 &&
                             (SSL_CTX_set1_groups_list(it, "X25519:P-256") == 1 ||
                              SSL_CTX_set1_groups_list(it, "P-256") == 1),
                         "set up TLS 1.3");
      ::SSL_CTX_clear_options(it, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
      ::SSL_CTX_set_num_tickets(it, 0);
      SSL_CTX_set_session_cache_mode(it, SSL_SESS_CACHE_OFF);
      SSL_CTX_set_mode(it, SSL_MODE_RELEASE_BUFFERS | SSL_MODE_NO_AUTO_CHAIN);
      ::SSL_CTX_set_verify(it, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
      ::SSL_CTX_set_cert_verify_callback(it, check_certificate, nullptr);
      return it;
    }();
    return shared;
  }

  static const Credentials& credentials_of(const SSL* ssl) {
    return static_cast<const State*>(SSL_get_app_data(ssl))->credentials_;
  }

  // With a secret no certificate is good, or a server could skip the proof by showing one.
  static int check_certificate(X509_STORE_CTX* store, void* /*argument*/) try {
    const auto* ssl = static_cast<const SSL*>(
        ::X509_STORE_CTX_get_ex_data(store, ::SSL_get_ex_data_X509_STORE_CTX_idx()));
    const auto* keys = std::get_if<PinnedKeys>(&credentials_of(ssl));
    EVP_PKEY* const key = ::X509_get0_pubkey(::X509_STORE_CTX_get0_cert(store));
    const bool is_pinned =
        keys != nullptr && key != nullptr && KeyPair::fingerprint_of(key) == keys->peer_fingerprint;
    if (!is_pinned) ::X509_STORE_CTX_set_error(store, X509_V_ERR_CERT_REJECTED);
    return is_pinned ? 1 : 0;
  } catch (const std::exception&) {
    return 0;
  }

  // OpenSSL takes a pre-shared key in the form of a session, which it then owns.
  static int make_pre_shared_key(SSL* ssl, SSL_SESSION** result) try {
    const std::string key = std::get<Secret>(credentials_of(ssl)).sign("TLS pre-shared key");
    std::unique_ptr<SSL_SESSION, void (*)(SSL_SESSION*)> session(::SSL_SESSION_new(),
                                                                 ::SSL_SESSION_free);
    const SSL_CIPHER* const cipher = ::SSL_CIPHER_find(ssl, kCipherSuiteCode.data());
    if (!session || cipher == nullptr ||
        ::SSL_SESSION_set1_master_key(session.get(), bytes_of(key), key.size()) != 1 ||
        ::SSL_SESSION_set_cipher(session.get(), cipher) != 1 ||
        ::SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) != 1) {
      return 0;
    }
    *result = session.release();
    return 1;
  } catch (const std::exception&) {
    return 0;
  }

  static int offer_pre_shared_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** name,
                                  std::size_t* name_size, SSL_SESSION** session) {
    *name = bytes_of(kPreSharedKeyName);
    *name_size = kPreSharedKeyName.size();
    return make_pre_shared_key(ssl, session);
  }

  static int find_pre_shared_key(SSL* ssl, const unsigned char* /*name*/, std::size_t /*name_size*/,
                                 SSL_SESSION** session) {
    return make_pre_shared_key(ssl, session);
  }

  // Returns false if OpenSSL needs more bytes, and throws if it has failed.
  bool has_succeeded(int result) const {
    const int code = ::SSL_get_error(ssl_.get(), result);
    if (code == SSL_ERROR_NONE || code == SSL_ERROR_WANT_READ) return code == SSL_ERROR_NONE;
    const bool is_peers_alert = (::SSL_get_shutdown(ssl_.get()) & SSL_RECEIVED_SHUTDOWN) != 0;
    throw Error(ErrorKind::kProtocol,
                fmt::format("{} (TLS: {})", explain_failure(is_peers_alert), take_openssl_error()));
  }

  std::string_view explain_failure(bool is_peers_alert) const {
    const bool has_secret = std::holds_alternative<Secret>(credentials_);
    if (is_peers_alert && !has_secret) return "it refused our key";
    if (is_established_) return "its bytes were altered on the way";
    if (is_peers_alert) {
      return "it refused our secret; HOROVOD_SECRET may be left over from another job";
    }
    return has_secret ? "it does not know this job's secret" : "it does not have the expected key";
  }

  Credentials credentials_;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
  std::string held_back_;
  bool is_established_ = false;
};

Tls::Tls(Role role, Credentials credentials)
    : state_(std::make_unique<State>(role, std::move(credentials))) {}
Tls::Tls(Tls&&) noexcept = default;
Tls& Tls::operator=(Tls&&) noexcept = default;
Tls::~Tls() = default;

std::string Tls::receive(std::string_view bytes) { return state_->receive(bytes); }

void Tls::send(std::string_view text) { state_->send(text); }

std::string Tls::take_output() { return state_->take_output(); }

bool Tls::is_established() const { return state_->is_established(); }

}  // namespace hvd
