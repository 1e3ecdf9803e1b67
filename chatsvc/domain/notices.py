"""The service's own words to users. The setting `notices` changes them, and adds languages."""

from typing import Literal

NoticeCode = Literal[
    "handed_over",
    "nobody_came",
    "outside_hours",
    "awaiting_staff",
    "request_approved",
    "request_denied",
    "request_expired",
    "request_withdrawn",
    "budget_exceeded",
    "reply_withheld",
    "awaiting_answer",
    "too_many_steps",
    "only_reasoning",
    "no_reply",
    "prompt_cut",
]
SHOWN_AS_REPLIES: tuple[NoticeCode, ...] = (
    "handed_over",
    "outside_hours",
    "awaiting_staff",
    "request_approved",
    "request_denied",
)

NOTICES: dict[NoticeCode, dict[str, str]] = {
    "handed_over": {"en": "A person will answer, in this session.", "zh-CN": "人工客服将在本对话中回复您。"},
    "nobody_came": {
        "en": "Nobody from our team is available right now. Leave an email address or a phone number, and we will get "
        "back to you. The assistant is back, and can help meanwhile.",
        "zh-CN": "目前暂无人工客服在线。请留下您的邮箱或电话，我们会尽快联系您。在此期间，智能助手将继续为您服务。",
    },
    "outside_hours": {
        "en": "Our team is away outside office hours. Leave an email address or a phone number, and we will get back "
        "to you. The assistant can help meanwhile.",
        "zh-CN": "现在是非工作时间，暂无人工客服在线。请留下您的邮箱或电话，我们会尽快联系您。"
        "在此期间，智能助手将继续为您服务。",
    },
    "awaiting_staff": {
        "en": "Your request is waiting for approval by our staff. You can go on writing meanwhile.",
        "zh-CN": "您的请求正在等待工作人员审批，在此期间您可以继续对话。",
    },
    "request_approved": {"en": "Our staff have approved your request.", "zh-CN": "工作人员已批准您的请求。"},
    "request_denied": {"en": "Our staff have declined your request.", "zh-CN": "工作人员未批准您的请求。"},
    "request_expired": {
        "en": "Your request was not decided in time, so it was not carried out. You can ask for it again.",
        "zh-CN": "您的请求未能及时得到审批，因此没有执行。您可以重新提出。",
    },
    "request_withdrawn": {
        "en": "You have withdrawn your request, so it was not carried out.",
        "zh-CN": "您已撤回请求，该请求没有执行。",
    },
    "budget_exceeded": {
        "en": "The assistant has reached its limit for today. Please try again tomorrow.",
        "zh-CN": "智能助手今日的使用额度已用完，请明天再试。",
    },
    "reply_withheld": {"en": "The reply was withheld.", "zh-CN": "该回复已被屏蔽。"},
    "awaiting_answer": {
        "en": "The turn is waiting for an approval or a tool's result.",
        "zh-CN": "正在等待确认或工具的结果。",
    },
    "too_many_steps": {
        "en": "The model was still calling tools in its last step. Raise the profile's max_steps.",
        "zh-CN": "模型在最后一步仍在调用工具。请调高该配置的 max_steps。",
    },
    "only_reasoning": {
        "en": "The model reasoned, and then ended without an answer.",
        "zh-CN": "模型思考后没有给出回答。",
    },
    "no_reply": {
        "en": "The model used up its tokens, on reasoning or on a tool call, before it began to answer. "
        "Raise the model's reasoning_tokens or the profile's reply_tokens.",
        "zh-CN": "模型在开始回答前已用完词元。请调高模型的 reasoning_tokens 或该配置的 reply_tokens。",
    },
    "prompt_cut": {
        "en": "The model's server did not take the whole prompt, so this reply may overlook what was said before.",
        "zh-CN": "模型服务未能接收完整的上下文，此回复可能忽略了之前的内容。",
    },
}
